package e2b

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const defaultForkTimeout = 15

// keptBy says what a pause keeps.
func keptBy(memory *bool) string {
	if isFalse(memory) {
		return "disk"
	}
	return "memory"
}

func (e *Edge) update(ctx context.Context, id string, to *airlockv1.Sandbox, fields ...string) error {
	_, err := e.api.UpdateSandbox(ctx, &airlockv1.UpdateSandboxRequest{Id: id, Sandbox: to, UpdateMask: &fieldmaskpb.FieldMask{Paths: fields}})
	return err
}

// findRunning is for the routes to which a paused sandbox does not exist.
func (e *Edge) findRunning(r *http.Request) (*airlockv1.Sandbox, error) {
	sb, err := e.find(r)
	if err == nil && isPaused(sb) {
		err = apierr.NoSandbox.New("sandbox %s is paused; connect to it first", sb.Id)
	}
	return sb, err
}

func (e *Edge) setTimeout(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct{ Timeout *int32 }
	sb, err := e.findRunning(r)
	if err = cmp.Or(readBody(w, r, &in), err); err == nil {
		err = e.update(r.Context(), sb.Id, &airlockv1.Sandbox{Ttl: seconds(in.Timeout, defaultTimeout)}, "ttl")
	}
	return http.StatusNoContent, nil, err
}

// pause suspends, since E2B's paused sandboxes are durable and never expire.
func (e *Edge) pause(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct{ Memory *bool }
	sb, err := e.find(r)
	if err = cmp.Or(readBody(w, r, &in), err); err != nil {
		return 0, nil, err
	}
	if sb.State == airlockv1.Sandbox_SUSPENDED {
		return 0, nil, apierr.WrongState.New("sandbox %s is paused already", sb.Id)
	}
	ctx, labels := context.WithoutCancel(r.Context()), map[string]string{}
	maps.Copy(labels, sb.Labels)
	run, err := e.presentRun(ctx, sb.Id)
	if labels[pausedLabel] = keptBy(in.Memory) + " " + run; err != nil {
		return 0, nil, err
	}
	// The deadline goes first, or it could delete what was just saved.
	if err := e.update(ctx, sb.Id, &airlockv1.Sandbox{Labels: labels}, "labels", "expire_time"); err != nil {
		return 0, nil, err
	}
	if _, err = e.api.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: sb.Id}); err == nil {
		return http.StatusNoContent, nil, nil
	}
	if apierr.Refused(err) {
		_ = e.update(ctx, sb.Id, &airlockv1.Sandbox{Labels: sb.Labels, ExpireTime: sb.ExpireTime}, "labels", "expire_time") // Or it lasts until it is killed.
	}
	if statusOf(err) == http.StatusConflict {
		// To the SDKs that status would mean that it is paused.
		err = apierr.Unavailable.New("%s", apierr.Message(err))
	}
	return 0, nil, err
}

// presentRun changes whenever a sandbox wakes, by whatever means, and differs in its forks.
func (e *Edge) presentRun(ctx context.Context, id string) (run string, err error) {
	resp, err := e.api.ListEvents(ctx, &airlockv1.ListEventsRequest{SandboxId: id})
	for _, event := range resp.GetEvents() {
		if event.Kind != airlockv1.Event_PAUSED && event.Kind != airlockv1.Event_SUSPENDED {
			run = event.Time.AsTime().Format(time.RFC3339Nano)
		}
	}
	return run, err
}

// keptOnlyDisk holds only where that was asked of this very pause, since it costs the memory.
func (e *Edge) keptOnlyDisk(ctx context.Context, sb *airlockv1.Sandbox) bool {
	kept, paused, _ := strings.Cut(sb.Labels[pausedLabel], " ")
	if kept != "disk" && sb.Labels[onTimeoutLabel] != "disk" {
		return false
	}
	run, err := e.presentRun(ctx, sb.Id)
	if run != paused {
		// Of all suspends, only a timeout's takes the deadline away.
		return err == nil && sb.Labels[onTimeoutLabel] == "disk" && sb.ExpireTime == nil
	}
	return err == nil && kept == "disk"
}

func (e *Edge) connect(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		Timeout *int32
		Memory  *bool
	}
	sb, err := e.find(r)
	if err = cmp.Or(readBody(w, r, &in), err); err != nil {
		return 0, nil, err
	}
	ctx, status, ttl := context.WithoutCancel(r.Context()), http.StatusOK, seconds(in.Timeout, defaultTimeout)
	if isPaused(sb) {
		fromDisk := (isFalse(in.Memory) || e.keptOnlyDisk(ctx, sb)) && sb.State == airlockv1.Sandbox_SUSPENDED
		if _, err := e.api.ResumeSandbox(ctx, &airlockv1.ResumeSandboxRequest{Id: sb.Id, BootFromDisk: fromDisk}); err != nil {
			return 0, nil, err
		}
		status = http.StatusCreated
	}
	var fields []string
	if sb.Labels[pausedLabel] != "" {
		delete(sb.Labels, pausedLabel)
		fields = append(fields, "labels")
	}
	// One that was made without a deadline, through our own API, is not given one.
	if sb.ExpireTime == nil && sb.Labels[onTimeoutLabel] != "" || sb.ExpireTime != nil && time.Until(sb.ExpireTime.AsTime()) < ttl.AsDuration() {
		fields = append(fields, "ttl")
	}
	if len(fields) > 0 {
		err = e.update(ctx, sb.Id, &airlockv1.Sandbox{Labels: sb.Labels, Ttl: ttl}, fields...)
	}
	answer, failed := e.open(r, sb)
	return status, answer, cmp.Or(err, failed)
}

func (e *Edge) fork(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct{ Count, Timeout *int32 }
	sb, err := e.find(r)
	if err = cmp.Or(readBody(w, r, &in), err); err != nil {
		return 0, nil, err
	}
	resp, err := e.api.ForkSandbox(r.Context(), &airlockv1.ForkSandboxRequest{Id: sb.Id, Count: in.Count, Ttl: seconds(in.Timeout, defaultForkTimeout)})
	var children []object
	for _, child := range resp.GetChildren() {
		answer, failed := object(nil), apierr.FromProblem(child.GetProblem())
		if child.GetSandbox() != nil {
			answer, failed = e.open(r, child.GetSandbox())
		}
		if failed != nil {
			children = append(children, object{"error": object{"code": statusOf(failed), "message": apierr.Message(failed)}})
		} else {
			children = append(children, object{"sandbox": answer})
		}
	}
	return http.StatusCreated, children, err
}
