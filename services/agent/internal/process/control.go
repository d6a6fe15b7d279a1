package process

import (
	"cmp"
	"context"
	"errors"
	"io"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

func (s *Service) describe(p *process) *airlockv1.Process {
	d := &airlockv1.Process{
		Id: p.id, State: airlockv1.Process_RUNNING, Pid: int32(p.shownPID), Command: p.command, User: p.user,
		Terminal: p.stdio.terminal != nil, StartTime: timestamppb.New(p.startTime), InputBytes: p.stdio.input.taken.Load(),
	}
	if isClosed(p.done) {
		d.State, d.Exit = airlockv1.Process_EXITED, p.exit
	}
	d.OutputEnd = s.position(p.log.End())
	return d
}

// StartProcess implements airlockv1.ProcessServiceServer.
func (s *Service) StartProcess(ctx context.Context, req *airlockv1.StartProcessRequest) (*airlockv1.Process, error) {
	p, _, err := s.start(ctx, req, options{openStdin: req.OpenStdin, terminal: req.Terminal}, false)
	if err != nil {
		return nil, err
	}
	return s.describe(p), nil
}

// GetProcess implements airlockv1.ProcessServiceServer.
func (s *Service) GetProcess(_ context.Context, req *airlockv1.GetProcessRequest) (*airlockv1.Process, error) {
	p, err := s.find(req.ProcessId)
	if err != nil {
		return nil, err
	}
	return s.describe(p), nil
}

// ListProcesses implements airlockv1.ProcessServiceServer.
func (s *Service) ListProcesses(_ context.Context, req *airlockv1.ListProcessesRequest) (*airlockv1.ListProcessesResponse, error) {
	resp := new(airlockv1.ListProcessesResponse)
	for _, p := range s.all() {
		if d := s.describe(p); d.Exit == nil || !req.RunningOnly {
			resp.Processes = append(resp.Processes, d)
		}
	}
	return resp, nil
}

// WaitProcess implements airlockv1.ProcessServiceServer.
func (s *Service) WaitProcess(ctx context.Context, req *airlockv1.WaitProcessRequest) (*airlockv1.Process, error) {
	p, err := s.find(req.ProcessId)
	if err != nil {
		return nil, err
	}
	select {
	case <-p.done:
		return s.describe(p), nil
	case <-ctx.Done():
		return nil, status.FromContextError(ctx.Err()).Err()
	}
}

// SignalProcess implements airlockv1.ProcessServiceServer.
func (s *Service) SignalProcess(_ context.Context, req *airlockv1.SignalProcessRequest) (*emptypb.Empty, error) {
	sig, err := parseSignal(cmp.Or(req.Signal, "KILL"))
	if err != nil {
		return nil, err
	}
	p, err := s.find(req.ProcessId)
	if err != nil {
		return nil, err
	}
	p.signal(sig, req.MainOnly)
	return &emptypb.Empty{}, nil
}

func parseSignal(text string) (unix.Signal, error) {
	const last = 64
	if n, err := strconv.Atoi(text); err == nil && n >= 1 && n <= last {
		return unix.Signal(n), nil
	}
	if sig := unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(text), "SIG")); sig != 0 {
		return sig, nil
	}
	return 0, apierr.Invalid.New("%q is not a signal; give a name such as TERM, or a number from 1 to %d", text, last)
}

// ResizeTerminal implements airlockv1.ProcessServiceServer.
func (s *Service) ResizeTerminal(_ context.Context, req *airlockv1.ResizeTerminalRequest) (*emptypb.Empty, error) {
	p, err := s.find(req.ProcessId)
	if err != nil {
		return nil, err
	}
	if p.stdio.terminal == nil {
		return nil, apierr.WrongState.New("the process has no terminal; start it with one")
	}
	if p.stdio.resize(req.Size) != nil {
		return nil, apierr.WrongState.New("the process's terminal has closed")
	}
	return &emptypb.Empty{}, nil
}

// SendInput implements airlockv1.ProcessServiceServer.
func (s *Service) SendInput(stream grpc.ClientStreamingServer[airlockv1.SendInputRequest, airlockv1.SendInputResponse]) error {
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	p, err := s.find(req.ProcessId)
	if err != nil {
		return err
	}
	resp := new(airlockv1.SendInputResponse)
	for err == nil {
		var n int
		n, err = p.stdio.input.write(stream.Context(), req.Data, req.Close)
		if resp.WrittenBytes += int64(n); err == nil {
			req, err = stream.Recv()
		}
	}
	if errors.Is(err, io.EOF) || errors.Is(err, errNotRead) {
		return stream.SendAndClose(resp)
	}
	return err
}
