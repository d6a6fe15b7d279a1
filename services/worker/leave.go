package worker

import (
	"log/slog"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
)

// leave returns once the worker's sandboxes are in the store, for a host whose VMs end with the worker.
// To give up would lose them, so only whoever stops the worker does that, by killing it.
func (w *Worker) leave(scheduler fleetv1.HostServiceClient) {
	w.leaving.Store(true)
	w.beatNow.Send()
	rarely := rate.Sometimes{Interval: time.Minute}
	for w.holdsAny() && w.life.Err() == nil {
		if _, err := scheduler.Evacuate(w.life, &fleetv1.EvacuateRequest{}); err != nil {
			rarely.Do(func() { slog.Warn("not all sandboxes have been suspended yet", "error", err) })
		}
		if w.holdsAny() {
			daemon.Sleep(w.life, time.Second)
		}
	}
}

// holdsAny reports whether a sandbox that the record knows has a VM or a disk here.
func (w *Worker) holdsAny() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(w.liveAndEnded(), func(s *sandbox) bool { return !s.inQuarantine() })
}
