package files

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

func watchNewFolder(t *testing.T, s *Service) (dir string, poll *airlockv1.GetWatcherEventsRequest) {
	dir = t.TempDir()
	made, err := s.CreateWatcher(t.Context(), &airlockv1.CreateWatcherRequest{Path: dir})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.removeWatcher(made.Id) })
	return dir, &airlockv1.GetWatcherEventsRequest{WatcherId: made.Id}
}

func TestAPollHasEveryEarlierChange(t *testing.T) {
	s := new(Service)
	dir, poll := watchNewFolder(t, s)
	if err := os.Remove(dir); err != nil {
		t.Fatal(err)
	}
	resp, err := s.GetWatcherEvents(t.Context(), poll)
	if err != nil || len(resp.Events) != 1 || resp.Events[0].Type != airlockv1.FileEvent_REMOVED || !resp.Ended {
		t.Errorf("got %v, %v", resp, err)
	}
}

func TestAFullWatcherGivesWhatItHasAndThenFails(t *testing.T) {
	s := new(Service)
	dir, poll := watchNewFolder(t, s)
	long := filepath.Join(dir, strings.Repeat("x", 240))
	made := maxHeldBytes / len(long)
	for i := range made {
		if err := os.Symlink("nowhere", long+strconv.Itoa(i)); err != nil {
			t.Fatal(err)
		}
	}
	seen := 0
	resp, err := s.GetWatcherEvents(t.Context(), poll)
	for ; len(resp.GetEvents()) > 0; resp, err = s.GetWatcherEvents(t.Context(), poll) {
		for _, event := range resp.Events {
			if event.Path != long+strconv.Itoa(seen) {
				t.Fatalf("event %d is %v", seen, event)
			}
			seen++
		}
	}
	if !apierr.LimitReached.Has(err) || seen < made/2 || s.heldBytes.Load() != 0 {
		t.Errorf("got %v after %d of %d events, with %d bytes held", err, seen, made, s.heldBytes.Load())
	}
}

func TestWatchersCountAsWatches(t *testing.T) {
	s := new(Service)
	_, first := watchNewFolder(t, s)
	for range maxWatches - 1 {
		watchNewFolder(t, s)
	}
	_, err := s.CreateWatcher(t.Context(), &airlockv1.CreateWatcherRequest{Path: t.TempDir()})
	if !apierr.LimitReached.Has(err) {
		t.Errorf("one more got %v", err)
	}
	if _, err := s.DeleteWatcher(t.Context(), &airlockv1.DeleteWatcherRequest{WatcherId: first.WatcherId}); err != nil {
		t.Fatal(err)
	}
	watchNewFolder(t, s)
}
