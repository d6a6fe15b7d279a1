package e2b

import (
	"context"
	"maps"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// The first release kept in labels which pauses were to keep no memory. Sandboxes that it
// made or paused still have them.
const (
	// pausedLabel is "memory" or "disk", and the start of the run that a pause was asked to end.
	pausedLabel = ownLabels + "paused"
	// oldDiskOnly is that "disk". As the value of onTimeoutLabel, it speaks of a timeout's pause.
	oldDiskOnly = "disk"
)

// diskOnlyByOldLabels holds only where that was asked of this very pause, since it costs the memory.
func (e *Edge) diskOnlyByOldLabels(ctx context.Context, sb *airlockv1.Sandbox) bool {
	kept, pausedRun, _ := strings.Cut(sb.Labels[pausedLabel], " ")
	atTimeout := sb.Labels[onTimeoutLabel] == oldDiskOnly
	if sb.State != airlockv1.Sandbox_SUSPENDED || kept != oldDiskOnly && !atTimeout {
		return false
	}
	resp, err := e.api.ListEvents(ctx, &airlockv1.ListEventsRequest{SandboxId: sb.Id})
	if err != nil || len(resp.Events) == 0 {
		return false
	}
	if presentRun(resp.Events) == pausedRun {
		return kept == oldDiskOnly
	}
	// A timeout's suspend takes the deadline away. An idle rule's and a move's say what they were.
	return atTimeout && sb.ExpireTime == nil && resp.Events[len(resp.Events)-1].Detail == ""
}

// presentRun changes whenever a sandbox wakes, by whatever means, and differs in its forks.
func presentRun(events []*airlockv1.Event) (run string) {
	for _, event := range events {
		if event.Kind != airlockv1.Event_PAUSED && event.Kind != airlockv1.Event_SUSPENDED {
			run = event.Time.AsTime().Format(time.RFC3339Nano)
		}
	}
	return run
}

// replaceOldLabels says the same in the sandbox's own settings, so that no old label
// can be taken to speak of the pause that follows.
func (e *Edge) replaceOldLabels(ctx context.Context, sb *airlockv1.Sandbox) error {
	if sb.Labels[pausedLabel] == "" && sb.Labels[onTimeoutLabel] != oldDiskOnly {
		return nil
	}
	to := &airlockv1.Sandbox{Labels: maps.Clone(sb.Labels), ExpireDiskOnly: sb.ExpireDiskOnly}
	delete(to.Labels, pausedLabel)
	if to.Labels[onTimeoutLabel] == oldDiskOnly {
		to.Labels[onTimeoutLabel] = diskOnly
		to.ExpireDiskOnly = true
	}
	req := &airlockv1.UpdateSandboxRequest{Id: sb.Id, Sandbox: to, UpdateMask: mask("labels", "expire_disk_only")}
	_, err := e.api.UpdateSandbox(ctx, req)
	return err
}
