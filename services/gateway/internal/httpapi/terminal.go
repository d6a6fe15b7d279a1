package httpapi

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/coder/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
)

const (
	subprotocol = "airlock.v1"
	// keyProtocol carries the API key of a browser, which can set no header.
	keyProtocol     = "airlock.key."
	maxMessageBytes = 1 << 20
	pongPatience    = 5 * time.Minute
)

type processEvents = grpc.ServerStreamingClient[airlockv1.ProcessEvent]

func takeKeyFromProtocols(r *http.Request) {
	for protocol := range strings.SplitSeq(strings.Join(r.Header.Values("Sec-WebSocket-Protocol"), ","), ",") {
		if key, ok := strings.CutPrefix(strings.TrimSpace(protocol), keyProtocol); ok && r.Header.Get("Authorization") == "" {
			r.Header.Set("Authorization", "Bearer "+key)
		}
	}
}

// wantWebSocket keeps a plain GET from starting a shell.
func wantWebSocket(r *http.Request) error {
	if !strings.EqualFold(r.Header.Get("Upgrade"), "websocket") || r.Header.Get("Sec-WebSocket-Key") == "" {
		return apierr.Invalid.New("this route is a WebSocket; see docs/commands.md")
	}
	return nil
}

func (a *api) openTerminal(w http.ResponseWriter, r *http.Request) error {
	req := &airlockv1.StreamExecRequest{Terminal: &airlockv1.TerminalSize{Columns: 80, Rows: 24}}
	if err := cmp.Or(wantWebSocket(r), parseQuery(r, req)); err != nil {
		return err
	}
	if req.SandboxId = r.PathValue("sandbox"); req.Command == "" && len(req.Argv) == 0 {
		req.Command = `exec "$0" -l`
	}
	events, err := a.processes.StreamExec(outgoing(r), req)
	if err != nil {
		return err
	}
	return a.serveTerminal(w, r, events)
}

func (a *api) attachTerminal(w http.ResponseWriter, r *http.Request) error {
	req, err := attachRequest(r)
	if err = cmp.Or(wantWebSocket(r), err); err != nil {
		return err
	}
	events, err := a.processes.AttachProcess(outgoing(r), req)
	if err != nil {
		return err
	}
	return a.serveTerminal(w, r, events)
}

// terminal joins a WebSocket to a process. Binary messages are its input and
// output, and text messages are JSON about it.
type terminal struct {
	api              *api
	conn             *websocket.Conn
	sandbox, process string
}

func (a *api) serveTerminal(w http.ResponseWriter, r *http.Request, events processEvents) error {
	first, err := events.Recv()
	if err != nil {
		return err
	}
	// Any origin may connect, since no cookie is ever a credential here.
	conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{Subprotocols: []string{subprotocol}, InsecureSkipVerify: true})
	if err != nil {
		return nil // Accept has answered.
	}
	defer conn.CloseNow() //nolint:errcheck // It is closed already, unless we failed.
	conn.SetReadLimit(maxMessageBytes)
	t := &terminal{api: a, conn: conn, sandbox: r.PathValue("sandbox"), process: first.GetStarted().GetId()}

	// The request's idempotency key stands for the start alone.
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(r.Context(), metadata.Pairs("authorization", r.Header.Get("Authorization"))))
	defer cancel()
	ended := make(chan error, 4)
	run := func(part func() error) {
		var err error
		defer func() { ended <- err }()
		defer daemon.Recover(ctx, "serve a terminal", &err)
		err = part()
	}
	go run(func() error { return t.relayOutput(ctx, first, events) })
	go run(func() error { return t.relayInput(ctx, ended) })
	go run(func() error { return t.keepAlive(ctx) })

	if err := <-ended; err != nil {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		_ = conn.Write(ctx, websocket.MessageText, slices.Concat([]byte(`{"error":`), errorJSON(err), []byte("}")))
		_ = conn.Close(websocket.StatusInternalError, "the stream was cut")
		return nil
	}
	_ = conn.Close(websocket.StatusNormalClosure, "")
	return nil
}

// keepAlive keeps proxies from closing a quiet terminal, and notices a client
// that has left while its input was waiting for the process.
func (t *terminal) keepAlive(ctx context.Context) error {
	for daemon.Sleep(ctx, heartbeat) {
		ping, cancel := context.WithTimeout(ctx, pongPatience)
		err := t.conn.Ping(ping)
		cancel()
		if err != nil {
			return apierr.Interrupted.New("no answer to a ping came through within %s", pongPatience)
		}
	}
	return nil
}

func (t *terminal) relayOutput(ctx context.Context, event *airlockv1.ProcessEvent, events processEvents) (err error) {
	for ; err == nil; event, err = events.Recv() {
		kind, data := websocket.MessageText, []byte(nil)
		if out := cmp.Or(event.GetStdout(), event.GetStderr()); out != nil {
			kind, data = websocket.MessageBinary, append(out.Data, out.Text...)
		} else if data, err = toJSON.Marshal(event); err != nil {
			return err
		}
		if err := t.conn.Write(ctx, kind, data); err != nil || event.GetExit() != nil {
			return err
		}
	}
	return err
}

// relayInput returns nil when the client leaves, which leaves the process running.
func (t *terminal) relayInput(ctx context.Context, ended chan<- error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	input, err := t.api.processes.SendInput(ctx)
	if err != nil {
		return err
	}
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		if err := input.RecvMsg(new(airlockv1.SendInputResponse)); apierr.Refused(err) {
			ended <- err
		}
	}()
	// What was typed just before the socket closed still reaches the process.
	defer func() {
		defer time.AfterFunc(daemon.Grace, cancel).Stop()
		_ = input.CloseSend()
		<-answered
	}()
	// When sending fails, the answer or the output says why.
	_ = input.Send(&airlockv1.SendInputRequest{SandboxId: t.sandbox, ProcessId: t.process})
	for {
		kind, data, err := t.conn.Read(ctx)
		if err != nil {
			return nil // There is no one left to tell.
		}
		if kind == websocket.MessageBinary {
			_ = input.Send(&airlockv1.SendInputRequest{Data: data})
			continue
		}
		size, err := parseResize(data)
		for again := err == nil; again; again = apierr.RateLimited.Has(err) && daemon.Sleep(ctx, time.Second) {
			_, err = t.api.processes.ResizeTerminal(ctx, &airlockv1.ResizeTerminalRequest{SandboxId: t.sandbox, ProcessId: t.process, Size: size})
		}
		if err != nil && !apierr.WrongState.Has(err) {
			return err
		}
	}
}

func parseResize(text []byte) (*airlockv1.TerminalSize, error) {
	var fields map[string]json.RawMessage
	size := new(airlockv1.TerminalSize)
	if json.Unmarshal(text, &fields) != nil || len(fields) != 1 || protojson.Unmarshal(fields["resize"], size) != nil {
		return nil, apierr.Invalid.New(`send input as binary messages; the only text message is {"resize": {"columns": N, "rows": N}}`)
	}
	return size, nil
}
