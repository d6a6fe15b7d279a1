package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/chunks"
)

// Streams says where a process's input comes from, and where its output goes.
type Streams struct {
	// Stdin, if set, is sent to its end, and the process's input is then closed.
	// A Read that blocks is left behind when the process ends.
	Stdin io.Reader
	// A nil Stdout or Stderr discards that stream.
	Stdout, Stderr io.Writer
	// Started, if set, is called before any output is written.
	Started func(*airlockv1.Process)
	// Gap, if set, is told of output that is no longer kept.
	Gap func(missedBytes int64)
	// Refused, if set, is told at the end what the sandbox was refused meanwhile.
	Refused func([]*airlockv1.Refusal)
}

// Run starts a command, relays its streams and returns how it ended. If it
// returns an error the command may still be running.
func (c *Client) Run(ctx context.Context, req *airlockv1.StreamExecRequest, s Streams) (*airlockv1.Exit, error) {
	if s.Stdin != nil && !req.OpenStdin {
		req = proto.CloneOf(req)
		req.OpenStdin = true
	}
	return c.follow(ctx, req.SandboxId, s, func(ctx context.Context) (events, error) { return c.StreamExec(ctx, req) })
}

// Attach relays the streams of a process that was started before.
func (c *Client) Attach(ctx context.Context, req *airlockv1.AttachProcessRequest, s Streams) (*airlockv1.Exit, error) {
	return c.follow(ctx, req.SandboxId, s, func(ctx context.Context) (events, error) { return c.AttachProcess(ctx, req) })
}

type events = grpc.ServerStreamingClient[airlockv1.ProcessEvent]

func (c *Client) follow(ctx context.Context, sandbox string, s Streams, open func(context.Context) (events, error)) (*airlockv1.Exit, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stream, err := open(ctx)
	for started := false; err == nil; {
		var event *airlockv1.ProcessEvent
		event, err = stream.Recv()
		switch e := event.GetEvent().(type) {
		case *airlockv1.ProcessEvent_Started:
			if started {
				continue
			}
			started = true
			if s.Started != nil {
				s.Started(e.Started)
			}
			if s.Stdin != nil {
				// Without its input the process might wait for ever, or take a part for the whole.
				go func() {
					if _, err := c.WriteInput(ctx, sandbox, e.Started.Id, s.Stdin); err != nil {
						cancel(fmt.Errorf("send the input: %w", err))
					}
				}()
			}
		case *airlockv1.ProcessEvent_Stdout:
			err = put(s.Stdout, e.Stdout)
		case *airlockv1.ProcessEvent_Stderr:
			err = put(s.Stderr, e.Stderr)
		case *airlockv1.ProcessEvent_Gap_:
			if s.Gap != nil {
				s.Gap(e.Gap.MissedBytes)
			}
		case *airlockv1.ProcessEvent_Exit:
			if s.Refused != nil {
				s.Refused(event.Refused)
			}
			return e.Exit, nil
		}
	}
	if errors.Is(err, io.EOF) {
		return nil, io.ErrUnexpectedEOF
	}
	return nil, cmp.Or(context.Cause(ctx), err)
}

func put(w io.Writer, out *airlockv1.ProcessEvent_Output) error {
	if w == nil {
		return nil
	}
	_, err := w.Write(append(out.Data, out.Text...))
	return err
}

// WriteInput sends all of r to a process, closes its input, and returns how much
// the process took.
func (c *Client) WriteInput(ctx context.Context, sandbox, process string, r io.Reader) (int64, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.SendInput(ctx)
	if err != nil {
		return 0, err
	}
	resp, err := chunks.Upload(stream, &airlockv1.SendInputRequest{SandboxId: sandbox, ProcessId: process}, r,
		func(data []byte) *airlockv1.SendInputRequest { return &airlockv1.SendInputRequest{Data: data} },
		&airlockv1.SendInputRequest{Close: true})
	return resp.GetWrittenBytes(), err
}
