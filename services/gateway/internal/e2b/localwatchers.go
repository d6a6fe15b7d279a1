package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/e2bv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const (
	maxWatchers       = 4096
	maxTenantWatchers = 512
	// maxWatcherBytes of events wait for the next poll, for up to watcherLife.
	maxWatcherBytes = 1 << 20
	watcherLife     = time.Hour
	// settleTime lets the events of a change that has just been answered arrive.
	settleTime = 100 * time.Millisecond
)

// watchers are the polled watches of sandboxes whose agents are too old to keep them. They are this gateway's alone.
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

func (e *Edge) createLocalWatcher(ctx context.Context, v visit, in *e2bv1.WatchRequest) (*e2bv1.Watcher, error) {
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
		started <- apierr.LimitReached.New(
			"a gateway keeps %d watchers, and %d of one tenant's; stop some", maxWatchers, maxTenantWatchers)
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

func (e *Edge) pollLocalWatcher(v visit, in *e2bv1.Watcher) (*e2bv1.FileEventList, error) {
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

func (e *Edge) removeLocalWatcher(v visit, in *e2bv1.Watcher) (*e2bv1.Empty, error) {
	e.watchers.mu.Lock()
	defer e.watchers.mu.Unlock()
	w, err := e.watchers.find(v, in.WatcherId)
	if err == nil {
		delete(e.watchers.byID, in.WatcherId)
		w.expiry.Reset(0)
	}
	return &e2bv1.Empty{}, err
}
