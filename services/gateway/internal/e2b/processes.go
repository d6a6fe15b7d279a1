package e2b

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/e2bv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/limits"
)

type sendEvent = func(*e2bv1.ProcessResponse) error

func sizeOf(t *e2bv1.Terminal) *airlockv1.TerminalSize {
	if t == nil {
		return nil
	}
	return &airlockv1.TerminalSize{Columns: int32(cmp.Or(t.Size.GetCols(), 80)), Rows: int32(cmp.Or(t.Size.GetRows(), 24))}
}

func (e *Edge) start(ctx context.Context, v visit, in *e2bv1.StartRequest, send sendEvent) error {
	if in.Tag != nil {
		return unsupported("tags on processes")
	}
	req := &airlockv1.StreamExecRequest{
		SandboxId: v.sandbox, User: v.user, Argv: append([]string{in.Process.GetCmd()}, in.Process.GetArgs()...),
		Env: in.Process.GetEnvs(), Cwd: in.Process.GetCwd(), Terminal: sizeOf(in.Pty), OpenStdin: !isFalse(in.Stdin),
	}
	if deadline, ok := ctx.Deadline(); ok {
		req.Timeout = durationpb.New(max(time.Millisecond, time.Until(deadline)))
	}
	if size := proto.Size(req); size > limits.RequestBytes {
		return apierr.Invalid.New("the command takes %d bytes, and %d are allowed; put it in a file",
			size, limits.RequestBytes)
	}
	events, err := e.api.StreamExec(ctx, req)
	if err != nil {
		return err
	}
	return relayOutput(ctx, v, events, send)
}

// attach replays nothing.
func (e *Edge) attach(ctx context.Context, v visit, in *e2bv1.ProcessRequest, send sendEvent) error {
	p, err := e.findProcess(ctx, v, in.Process, false)
	if err != nil {
		return err
	}
	events, err := e.api.AttachProcess(ctx, &airlockv1.AttachProcessRequest{SandboxId: v.sandbox, ProcessId: p.Id, Offset: p.OutputEnd.GetOffset()})
	if err != nil {
		return err
	}
	return relayOutput(ctx, v, events, send)
}

func relayOutput(ctx context.Context, v visit, events grpc.ServerStreamingClient[airlockv1.ProcessEvent], send sendEvent) error {
	terminal := false
	err := pump(ctx, v.keepalive, events.Recv, func(in *airlockv1.ProcessEvent) error {
		out := new(e2bv1.ProcessEvent)
		switch started, exit := in.GetStarted(), in.GetExit(); {
		case started != nil:
			out.Start, terminal = &e2bv1.ProcessEvent_Start{Pid: uint32(started.Pid)}, started.Terminal
		case exit.GetTimedOut():
			return apierr.DeadlineExceeded.New("the command was killed at its timeout")
		case exit != nil:
			out.End = describeExit(exit)
		case in.GetGap() != nil:
			return apierr.LimitReached.New("%d bytes of output were lost, since they were read too slowly", in.GetGap().MissedBytes)
		case terminal:
			out.Data = &e2bv1.ProcessEvent_Data{Pty: in.GetStdout().GetData()}
		default:
			out.Data = &e2bv1.ProcessEvent_Data{Stdout: in.GetStdout().GetData(), Stderr: in.GetStderr().GetData()}
		}
		return send(&e2bv1.ProcessResponse{Event: out})
	}, func() error {
		return send(&e2bv1.ProcessResponse{Event: &e2bv1.ProcessEvent{Keepalive: &e2bv1.Empty{}}})
	})
	if errors.Is(err, io.EOF) {
		return nil
	}
	// The API may cut its stream at the deadline just before our own context notices that.
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return apierr.DeadlineExceeded.New("the call has reached its timeout")
	}
	return err
}

func describeExit(exit *airlockv1.Exit) *e2bv1.ProcessEvent_End {
	end := &e2bv1.ProcessEvent_End{ExitCode: exit.ExitCode, Exited: true, Status: fmt.Sprint("exit status ", exit.ExitCode)}
	if exit.Signal != 0 {
		end = &e2bv1.ProcessEvent_End{ExitCode: -1, Status: "signal: " + syscall.Signal(exit.Signal).String()}
	}
	if end.ExitCode != 0 {
		end.Error = &end.Status
	}
	return end
}

func (e *Edge) findProcess(ctx context.Context, v visit, which *e2bv1.Selector, running bool) (*airlockv1.Process, error) {
	if which.GetTag() != "" {
		return nil, unsupported("tags on processes")
	}
	all, err := e.api.ListProcesses(ctx, &airlockv1.ListProcessesRequest{SandboxId: v.sandbox, RunningOnly: running})
	for _, p := range slices.Backward(all.GetProcesses()) {
		if uint32(p.Pid) == which.GetPid() && (p.Exit == nil || !running) {
			return p, nil
		}
	}
	return nil, cmp.Or(err, apierr.NoProcess.New("the sandbox has no process %d", which.GetPid()))
}

func (e *Edge) listProcesses(ctx context.Context, v visit, _ *e2bv1.Empty) (*e2bv1.ProcessList, error) {
	all, err := e.api.ListProcesses(ctx, &airlockv1.ListProcessesRequest{SandboxId: v.sandbox, RunningOnly: true})
	list := new(e2bv1.ProcessList)
	for _, p := range all.GetProcesses() {
		// The SDKs' commands are "/bin/bash -l -c TEXT".
		if words := strings.SplitN(p.Command, " ", 4); p.Exit == nil {
			list.Processes = append(list.Processes, &e2bv1.ProcessList_Process{Pid: uint32(p.Pid), Config: &e2bv1.Command{Cmd: words[0], Args: words[1:]}})
		}
	}
	return list, err
}

func (e *Edge) input(ctx context.Context, v visit, which *e2bv1.Selector, data io.Reader, last *airlockv1.SendInputRequest) (*e2bv1.Empty, error) {
	p, err := e.findProcess(ctx, v, which, true)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := e.api.SendInput(ctx)
	if err == nil {
		first := &airlockv1.SendInputRequest{SandboxId: v.sandbox, ProcessId: p.Id}
		_, err = chunks.Upload(stream, first, data, func(data []byte) *airlockv1.SendInputRequest { return &airlockv1.SendInputRequest{Data: data} }, last)
	}
	return &e2bv1.Empty{}, err
}

type inputData struct{ *e2bv1.Input }

func (in inputData) GetData() []byte { return append(in.GetStdin(), in.GetPty()...) }

func (e *Edge) sendInput(ctx context.Context, v visit, in *e2bv1.InputRequest) (*e2bv1.Empty, error) {
	return e.input(ctx, v, in.Process, bytes.NewReader(inputData{in.Input}.GetData()), nil)
}

func (e *Edge) closeInput(ctx context.Context, v visit, in *e2bv1.ProcessRequest) (*e2bv1.Empty, error) {
	return e.input(ctx, v, in.Process, new(bytes.Reader), &airlockv1.SendInputRequest{Close: true})
}

func (e *Edge) streamInput(ctx context.Context, stream *connect.ClientStream[e2bv1.StreamInputRequest]) (*connect.Response[e2bv1.Empty], error) {
	if !stream.Receive() || stream.Msg().GetStart() == nil {
		return nil, connectError(ctx, apierr.Invalid.New("the stream must begin with start"))
	}
	_, err := e.input(ctx, visitOf(ctx), stream.Msg().GetStart().Process, chunks.NewReader(inputData{}, func() (inputData, error) {
		if !stream.Receive() {
			return inputData{}, cmp.Or(stream.Err(), io.EOF)
		}
		return inputData{stream.Msg().GetData().GetInput()}, nil
	}), nil)
	return connect.NewResponse(&e2bv1.Empty{}), connectError(ctx, err)
}

func (e *Edge) resize(ctx context.Context, v visit, in *e2bv1.UpdateRequest) (*e2bv1.Empty, error) {
	p, err := e.findProcess(ctx, v, in.Process, true)
	if err == nil {
		_, err = e.api.ResizeTerminal(ctx, &airlockv1.ResizeTerminalRequest{SandboxId: v.sandbox, ProcessId: p.Id, Size: sizeOf(in.Pty)})
	}
	return &e2bv1.Empty{}, err
}

func (e *Edge) signal(ctx context.Context, v visit, in *e2bv1.SignalRequest) (*e2bv1.Empty, error) {
	p, err := e.findProcess(ctx, v, in.Process, true)
	if err == nil {
		_, err = e.api.SignalProcess(ctx, &airlockv1.SignalProcessRequest{SandboxId: v.sandbox, ProcessId: p.Id, Signal: strconv.Itoa(int(in.Signal)), MainOnly: true})
	}
	return &e2bv1.Empty{}, err
}
