package e2b

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const defaultForkTimeout = 15

func mask(fields ...string) *fieldmaskpb.FieldMask { return &fieldmaskpb.FieldMask{Paths: fields} }

func (e *Edge) setTimeout(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct{ Timeout *int32 }
	if err := readBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	_, err := e.api.UpdateSandbox(r.Context(), &airlockv1.UpdateSandboxRequest{
		Id:         strings.ToValidUTF8(r.PathValue("id"), "?"),
		Sandbox:    &airlockv1.Sandbox{Ttl: seconds(in.Timeout, defaultTimeout)},
		UpdateMask: mask("ttl"),
		IfState:    states["running"],
	})
	if apierr.WrongState.Has(err) {
		// To this route, one that does not run does not exist.
		err = apierr.NoSandbox.New("%s; if it is paused, connect to it first", apierr.Message(err))
	}
	return http.StatusNoContent, nil, err
}

// pause suspends, since E2B's paused sandboxes are durable and never expire.
func (e *Edge) pause(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct{ Memory *bool }
	if err := readBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	sb, err := e.find(r)
	if err != nil {
		return 0, nil, err
	}
	if sb.State == airlockv1.Sandbox_SUSPENDED {
		return 0, nil, apierr.WrongState.New("sandbox %s is paused already", sb.Id)
	}
	ctx := context.WithoutCancel(r.Context())
	if err := e.replaceOldLabels(ctx, sb); err != nil {
		return 0, nil, err
	}
	req := &airlockv1.SuspendSandboxRequest{Id: sb.Id, ClearDeadline: true, DiskOnly: isFalse(in.Memory)}
	_, err = e.api.SuspendSandbox(ctx, req)
	if statusOf(err) == http.StatusConflict {
		// To the SDKs that status would mean that it is paused.
		err = apierr.Unavailable.New("%s", apierr.Message(err))
	}
	return http.StatusNoContent, nil, err
}

func (e *Edge) connect(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		Timeout *int32
		Memory  *bool
	}
	if err := readBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	sb, err := e.find(r)
	if err != nil {
		return 0, nil, err
	}
	ctx := context.WithoutCancel(r.Context())
	req := &airlockv1.ResumeSandboxRequest{
		Id:             sb.Id,
		BootFromDiskIf: airlockv1.ResumeSandboxRequest_DISK_ONLY,
		MinTtl:         seconds(in.Timeout, defaultTimeout),
		// One that was made without a deadline, through our own API, is not given one.
		AddDeadline: sb.Labels[onTimeoutLabel] != "",
	}
	if isFalse(in.Memory) || e.diskOnlyByOldLabels(ctx, sb) {
		req.BootFromDiskIf = airlockv1.ResumeSandboxRequest_SUSPENDED
	}
	if _, err := e.api.ResumeSandbox(ctx, req); err != nil {
		return 0, nil, err
	}
	answer, err := e.open(r, sb)
	if isPaused(sb) {
		return http.StatusCreated, answer, err
	}
	return http.StatusOK, answer, err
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
