package httpapi

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

func labelProcessEvent(e *airlockv1.ProcessEvent) (name, id string) {
	return eventName(e), fmt.Sprintf("%d:%d", e.Next.GetEpoch(), e.Next.GetOffset())
}

// parseEventID undoes labelProcessEvent.
func parseEventID(id string) (*airlockv1.Position, error) {
	left, right, _ := strings.Cut(id, ":")
	epoch, err1 := strconv.ParseInt(left, 10, 32)
	offset, err2 := strconv.ParseInt(right, 10, 64)
	if err1 != nil || err2 != nil {
		return nil, apierr.Invalid.New("Last-Event-ID: %q is not the id of an event; those are EPOCH:OFFSET", id)
	}
	return &airlockv1.Position{Epoch: int32(epoch), Offset: offset}, nil
}

func (a *api) streamExec(w http.ResponseWriter, r *http.Request) error {
	req := new(airlockv1.StreamExecRequest)
	if err := parseBody(w, r, req); err != nil {
		return err
	}
	req.SandboxId = r.PathValue("sandbox")
	stream, err := a.processes.StreamExec(outgoing(r), req)
	if err != nil {
		return err
	}
	return sendEvents(w, stream.Recv, labelProcessEvent)
}

func attachRequest(r *http.Request) (*airlockv1.AttachProcessRequest, error) {
	req := new(airlockv1.AttachProcessRequest)
	if err := parseQuery(r, req); err != nil {
		return nil, err
	}
	req.SandboxId, req.ProcessId = r.PathValue("sandbox"), r.PathValue("process")
	if id := r.Header.Get("Last-Event-ID"); id != "" {
		at, err := parseEventID(id)
		if err != nil {
			return nil, err
		}
		req.Epoch, req.Offset = at.Epoch, at.Offset
	}
	return req, nil
}

func (a *api) attach(w http.ResponseWriter, r *http.Request) error {
	req, err := attachRequest(r)
	if err != nil {
		return err
	}
	stream, err := a.processes.AttachProcess(outgoing(r), req)
	if err != nil {
		return err
	}
	return sendEvents(w, stream.Recv, labelProcessEvent)
}

func (a *api) sendInput(w http.ResponseWriter, r *http.Request) error {
	last := new(airlockv1.SendInputRequest)
	if err := parseQuery(r, last); err != nil {
		return err
	}
	stream, err := a.processes.SendInput(outgoing(r))
	if err != nil {
		return err
	}
	head := &airlockv1.SendInputRequest{SandboxId: r.PathValue("sandbox"), ProcessId: r.PathValue("process")}
	return upload(w, r, stream, head, func(data []byte) *airlockv1.SendInputRequest { return &airlockv1.SendInputRequest{Data: data} }, last)
}
