package e2b

import (
	"cmp"
	"context"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/e2bv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rawtext"
)

// The watches that Python's synchronous SDK polls live in the guest. Their ids say all else that a gateway needs.
const (
	inGuest     = "guest."
	withEntries = ".entries"
	// maxPollCalls is enough for all that a guest holds for a watcher.
	maxPollCalls = 9
	maxPollBytes = 8 << 20
	// entriesPatience keeps a poll within its caller's timeout, since the guest no longer has its events.
	entriesPatience = 10 * time.Second
)

func parseWatcherID(text string) (id string, entries, isInGuest bool) {
	text, isInGuest = strings.CutPrefix(text, inGuest)
	id, entries = strings.CutSuffix(text, withEntries)
	return rawtext.Encode(id), entries, isInGuest
}

func (e *Edge) createWatcher(ctx context.Context, v visit, in *e2bv1.WatchRequest) (*e2bv1.Watcher, error) {
	req := &airlockv1.CreateWatcherRequest{
		SandboxId: v.sandbox, User: v.user, Path: cmp.Or(in.Path, "."), Recursive: in.Recursive,
	}
	made, err := e.api.CreateWatcher(ctx, req)
	// These are what an agent and a worker of an earlier release lead to.
	if apierr.WrongState.Has(err) || apierr.Interrupted.Has(err) {
		return e.createLocalWatcher(ctx, v, in)
	}
	if err != nil {
		return nil, err
	}
	if !made.Folder {
		// If this fails, the watcher expires.
		_, _ = e.api.DeleteWatcher(ctx, &airlockv1.DeleteWatcherRequest{SandboxId: v.sandbox, WatcherId: made.Id})
		return nil, errNotAFolder(in.Path)
	}
	id := inGuest + made.Id
	if in.IncludeEntry {
		id += withEntries
	}
	return &e2bv1.Watcher{WatcherId: id}, nil
}

func (e *Edge) pollWatcher(ctx context.Context, v visit, in *e2bv1.Watcher) (*e2bv1.FileEventList, error) {
	id, entries, isInGuest := parseWatcherID(in.WatcherId)
	if !isInGuest {
		return e.pollLocalWatcher(v, in)
	}
	list, size := new(e2bv1.FileEventList), 0
	known, start := map[string]*e2bv1.Entry{}, time.Now()
	for range maxPollCalls {
		page, err := e.api.GetWatcherEvents(ctx, &airlockv1.GetWatcherEventsRequest{SandboxId: v.sandbox, WatcherId: id})
		if err != nil && len(list.Events) == 0 {
			return nil, err
		}
		for _, event := range page.GetEvents() {
			entry, seen := known[event.Path]
			if entries && !seen && time.Since(start) < entriesPatience {
				entry, _ = e.entryAt(ctx, v, event.Path) // It may be gone.
				known[event.Path] = entry
			}
			for _, out := range translateEvent(page.Path, event, entry) {
				// A guest wrote them, so its own limit cannot be relied on.
				if size += proto.Size(out) + itemBytes; size > maxPollBytes {
					return nil, errOverflow
				}
				list.Events = append(list.Events, out)
			}
		}
		if !page.GetMore() {
			break
		}
	}
	return list, nil
}

func (e *Edge) removeWatcher(ctx context.Context, v visit, in *e2bv1.Watcher) (*e2bv1.Empty, error) {
	id, _, isInGuest := parseWatcherID(in.WatcherId)
	if !isInGuest {
		return e.removeLocalWatcher(v, in)
	}
	_, err := e.api.DeleteWatcher(ctx, &airlockv1.DeleteWatcherRequest{SandboxId: v.sandbox, WatcherId: id})
	return &e2bv1.Empty{}, err
}
