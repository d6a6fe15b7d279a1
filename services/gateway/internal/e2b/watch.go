package e2b

import (
	"cmp"
	"context"
	"errors"
	"io"
	"path"
	"strings"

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
			return errNotAFolder(event.Path)
		case event.Type == airlockv1.FileEvent_STARTED:
			top = event.Path
			return send(&e2bv1.WatchResponse{Start: &e2bv1.Empty{}})
		}
		var entry *e2bv1.Entry
		if in.IncludeEntry {
			entry, _ = e.entryAt(ctx, v, event.Path) // It may be gone.
		}
		for _, out := range translateEvent(top, event, entry) {
			if err := send(&e2bv1.WatchResponse{Filesystem: out}); err != nil {
				return err
			}
		}
		return nil
	}, func() error { return send(&e2bv1.WatchResponse{Keepalive: &e2bv1.Empty{}}) })
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// translateEvent follows the creation of a file that has its contents already by the write that E2B would show.
func translateEvent(top string, event *airlockv1.FileEvent, entry *e2bv1.Entry) []*e2bv1.FileEvent {
	name := strings.TrimPrefix(strings.TrimPrefix(path.Clean(event.Path), path.Clean(top)), "/")
	name = strings.Clone(cmp.Or(name, "."))
	out := []*e2bv1.FileEvent{{Name: name, Type: eventTypes[event.Type], Entry: entry}}
	if event.Whole && !event.Folder {
		out = append(out, &e2bv1.FileEvent{Name: name, Type: e2bv1.EventType_EVENT_TYPE_WRITE, Entry: entry})
	}
	return out
}

func errNotAFolder(name string) error { return apierr.Invalid.New("%q is not a folder", name) }
