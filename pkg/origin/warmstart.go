package origin

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/machine"
)

const (
	defaultReadyTimeout = 2 * time.Minute
	checkInterval       = 200 * time.Millisecond
	// shownBytes of each output fit into an error.
	shownBytes = 1500
	// answerPatience is how long a guest may take over what should be instant.
	answerPatience = 30 * time.Second
)

func starts(w *airlockv1.WarmStart) bool { return w.GetCommand() != "" || len(w.GetArgv()) > 0 }

// warmStart runs a template's start command, and waits until it is ready.
func warmStart(ctx context.Context, m *machine.Machine, w *airlockv1.WarmStart) error {
	if !starts(w) {
		return nil
	}
	timeout := cmp.Or(w.Timeout.AsDuration(), defaultReadyTimeout)
	deadline := time.Now().Add(timeout)
	ctx, cancel := context.WithTimeout(ctx, timeout+answerPatience)
	defer cancel()
	agent := airlockv1.NewProcessServiceClient(m.Agent())
	p, err := agent.StartProcess(ctx, &airlockv1.StartProcessRequest{Command: w.Command, Argv: w.Argv})
	if err != nil {
		return apierr.StartFailed.New("the start command did not start: %s", apierr.Message(err))
	}
	var checks []*airlockv1.ExecRequest
	if w.ReadyPort != 0 {
		checks = append(checks, &airlockv1.ExecRequest{Argv: []string{guest.AgentPath, guest.ProbeCommand, strconv.Itoa(int(w.ReadyPort))}, User: "0:0"})
	}
	if w.ReadyCommand != "" {
		checks = append(checks, &airlockv1.ExecRequest{Command: w.ReadyCommand})
	}
	for id := p.Id; ; {
		lacking, err := check(ctx, m, checks, deadline)
		if err == nil {
			p, err = agent.GetProcess(ctx, &airlockv1.GetProcessRequest{ProcessId: id})
		}
		if len(checks) == 0 && p.GetExit() == nil {
			lacking = "it has not exited; a server needs a readiness check (--ready or --ready-port)"
		}
		switch {
		case err != nil:
			return apierr.StartFailed.New("the guest did not answer while it was starting: %s", apierr.Message(err))
		case p.Exit.GetOomKilled():
			return apierr.StartFailed.New("the start command ran out of memory; give the template more%s", outputOf(ctx, agent, p))
		case p.Exit.GetExitCode() != 0:
			return apierr.StartFailed.New("the start command exited with %d%s", p.Exit.ExitCode, outputOf(ctx, agent, p))
		case lacking == "":
			return nil
		case time.Now().After(deadline) || !daemon.Sleep(ctx, checkInterval):
			return apierr.StartFailed.New("the start command was not ready within %s: %s%s", timeout, lacking, outputOf(ctx, agent, p))
		}
	}
}

// check says what is lacking, if anything.
func check(ctx context.Context, m *machine.Machine, checks []*airlockv1.ExecRequest, deadline time.Time) (string, error) {
	for _, req := range checks {
		req.Timeout, req.MaxOutputBytes = durationpb.New(max(time.Until(deadline), 2*time.Second)), new(int32(shownBytes/4))
		resp, err := m.Try(ctx, req)
		if err != nil {
			return "", err
		}
		if resp.ExitCode != 0 {
			return fmt.Sprintf("its check exited with %d, and said %.400q", resp.ExitCode, strings.TrimSpace(resp.Stdout+resp.Stderr)), nil
		}
	}
	return "", nil
}

func outputOf(ctx context.Context, agent airlockv1.ProcessServiceClient, p *airlockv1.Process) string {
	end := p.OutputEnd.GetOffset()
	if end <= 0 {
		return ""
	}
	ctx, cancel := context.WithTimeout(ctx, answerPatience)
	defer cancel()
	var text []byte
	events, err := agent.AttachProcess(ctx, &airlockv1.AttachProcessRequest{ProcessId: p.Id, Offset: max(0, end-shownBytes)})
	for event := new(airlockv1.ProcessEvent); err == nil && event.Next.GetOffset() < end && len(text) < shownBytes; {
		event, err = events.Recv()
		text = append(append(text, event.GetStdout().GetData()...), event.GetStderr().GetData()...)
	}
	return "; its output ends:\n" + string(text[max(0, len(text)-shownBytes):])
}
