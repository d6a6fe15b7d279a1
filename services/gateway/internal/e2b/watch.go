package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"path"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/e2bv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
)

var eventTypes = map[airlockv1.FileEvent_Type]e2bv1.EventType{
	airlockv1.FileEvent_CREATED: e2bv1.EventType_EVENT_TYPE_CREATE, airlockv1.FileEvent_MODIFIED: e2bv1.EventType_EVENT_TYPE_WRITE,
	airlockv1.FileEvent_REMOVED: e2bv1.EventType_EVENT_TYPE_REMOVE, airlockv1.FileEvent_MOVED: e2bv1.EventType_EVENT_TYPE_RENAME,
	airlockv1.FileEvent_ATTRIBUTES: e2bv1.EventType_EVENT_TYPE_CHMOD,
}

var errOverflow = apierr.LimitReached.New("changes were lost, since they were read too slowly; watch again")

func (e *Edge) watch(ctx context.Context, v visit, in *e2bv1.WatchRequest, send func(*e2bv1.WatchResponse) error) (err error) {
	// A polled watch runs outside any request.
	defer daemon.Recover(ctx, "watch files for E2B", &err)
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	events, err := e.api.WatchFiles(ctx, &airlockv1.WatchFilesRequest{SandboxId: v.sandbox, User: v.user, Path: cmp.Or(in.Path, "."), Recursive: in.Recursive})
	if err != nil {
		return err
	}
	var top string
	err = pump(ctx, v.keepalive, events.Recv, func(event *airlockv1.FileEvent) error {
		switch {
		case event.Type == airlockv1.FileEvent_OVERFLOW:
			return errOverflow
		case event.Type == airlockv1.FileEvent_STARTED && !event.Folder:
			return apierr.Invalid.New("%q is not a folder", event.Path)
		case event.Type == airlockv1.FileEvent_STARTED:
			top = path.Clean(event.Path)
			return send(&e2bv1.WatchResponse{Start: &e2bv1.Empty{}})
		}
		out := &e2bv1.FileEvent{Name: strings.Clone(cmp.Or(strings.TrimPrefix(strings.TrimPrefix(path.Clean(event.Path), top), "/"), ".")), Type: eventTypes[event.Type]}
		if in.IncludeEntry {
			out.Entry, _ = e.entryAt(ctx, v, event.Path) // It may be gone.
		}
		err := send(&e2bv1.WatchResponse{Filesystem: out})
		if err == nil && event.Whole && !event.Folder {
			err = send(&e2bv1.WatchResponse{Filesystem: &e2bv1.FileEvent{Name: out.Name, Type: e2bv1.EventType_EVENT_TYPE_WRITE, Entry: out.Entry}})
		}
		return err
	}, func() error { return send(&e2bv1.WatchResponse{Keepalive: &e2bv1.Empty{}}) })
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

const (
	maxWatchers       = 4096
	maxTenantWatchers = 512
	// maxWatcherBytes of events wait for the next poll, for up to watcherLife.
	maxWatcherBytes = 1 << 20
	watcherLife     = time.Hour
	// settleTime lets the events of a change that has just been answered arrive.
	settleTime = 100 * time.Millisecond
)

// watchers are the watches that Python's synchronous SDK polls. They are this gateway's alone.
type watchers struct {
	mu   sync.Mutex
	byID map[string]*watcher
}

// watcher is guarded by watchers.mu.
type watcher struct {
	tenant, token string
	expiry        *time.Timer
	events        []*e2bv1.FileEvent
	bytes         int
	err           error
}

func (e *Edge) createWatcher(ctx context.Context, v visit, in *e2bv1.WatchRequest) (*e2bv1.Watcher, error) {
	all, id, w := &e.watchers, rand.Text(), &watcher{tenant: v.tenant, token: v.token}
	life, end := context.WithCancel(withKey(e.life, v.token))
	all.mu.Lock()
	if all.byID == nil {
		all.byID = map[string]*watcher{}
	}
	w.expiry = time.AfterFunc(watcherLife, func() {
		end()
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.byID, id)
	})
	all.byID[id] = w
	own := 0
	for _, other := range all.byID {
		if other.tenant == v.tenant {
			own++
		}
	}
	full := len(all.byID) > maxWatchers || own > maxTenantWatchers
	all.mu.Unlock()
	started := make(chan error, 1)
	if full {
		started <- apierr.LimitReached.New("a gateway keeps %d watchers, and %d of one tenant's; stop some", maxWatchers, maxTenantWatchers)
	} else {
		go e.gather(life, v, in, w, started)
	}
	var err error
	select {
	case err = <-started:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		w.expiry.Reset(0)
	}
	return &e2bv1.Watcher{WatcherId: id}, err
}

func (e *Edge) gather(ctx context.Context, v visit, in *e2bv1.WatchRequest, w *watcher, started chan<- error) {
	var once sync.Once
	err := e.watch(ctx, v, in, func(resp *e2bv1.WatchResponse) error {
		if resp.Start != nil {
			once.Do(func() { started <- nil })
		}
		e.watchers.mu.Lock()
		defer e.watchers.mu.Unlock()
		if resp.Filesystem != nil {
			if w.bytes += proto.Size(resp) + itemBytes; w.bytes > maxWatcherBytes {
				return errOverflow
			}
			w.events = append(w.events, resp.Filesystem)
		}
		return nil
	})
	once.Do(func() { started <- cmp.Or(err, io.ErrUnexpectedEOF) })
	e.watchers.mu.Lock()
	defer e.watchers.mu.Unlock()
	// One that has ended gives up its place sooner.
	w.err = err
	w.expiry.Reset(time.Minute)
}

// find needs all.mu.
func (all *watchers) find(v visit, id string) (*watcher, error) {
	if w := all.byID[id]; w != nil && w.token == v.token {
		return w, nil
	}
	return nil, apierr.NoProcess.New("this gateway has no such watcher; it may have ended, so watch again")
}

func (e *Edge) pollWatcher(_ context.Context, v visit, in *e2bv1.Watcher) (*e2bv1.FileEventList, error) {
	time.Sleep(settleTime)
	e.watchers.mu.Lock()
	defer e.watchers.mu.Unlock()
	w, err := e.watchers.find(v, in.WatcherId)
	if err == nil && len(w.events) == 0 {
		err = w.err
	}
	if err != nil {
		return nil, err
	}
	list := &e2bv1.FileEventList{Events: w.events}
	if w.events, w.bytes = nil, 0; w.err == nil {
		w.expiry.Reset(watcherLife)
	}
	return list, nil
}

func (e *Edge) removeWatcher(_ context.Context, v visit, in *e2bv1.Watcher) (*e2bv1.Empty, error) {
	e.watchers.mu.Lock()
	defer e.watchers.mu.Unlock()
	w, err := e.watchers.find(v, in.WatcherId)
	if err == nil {
		delete(e.watchers.byID, in.WatcherId)
		w.expiry.Reset(0)
	}
	return &e2bv1.Empty{}, err
}
