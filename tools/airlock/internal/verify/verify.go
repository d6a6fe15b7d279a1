// Package verify proves that a stack works, by taking one sandbox through its life.
package verify

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

const (
	// deadline also ends the sandboxes of a run that is killed.
	deadline       = 15 * time.Minute
	deleteDeadline = time.Minute
	// markFile is in memory, so only a VM that has carried on still has it.
	markFile = "/dev/shm/mark"
	// refusedHost is under a name that is reserved, so no host is reached even if the refusal fails.
	refusedHost = "refused.test"
)

// Result is the outcome of one step.
type Result struct {
	Name string `json:"name"`
	// Status is "ok" or "failed".
	Status  string  `json:"status"`
	Seconds float64 `json:"seconds"`
	Detail  string  `json:"detail"`
}

type step struct {
	name string
	do   func(context.Context) (detail string, err error)
}

type trial struct {
	api  *client.Client
	mark string
	// made has the sandbox first, and then its child.
	made []string
}

// Run reports each step as it ends. After the first that fails, it only deletes what it has made.
func Run(ctx context.Context, api *client.Client, report func(Result)) error {
	t := &trial{api: api, mark: rand.Text()}
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	var err error
	for _, s := range []step{
		{"create", t.create},
		{"command", t.command},
		{"egress refusal", t.refusal},
		{"fork", t.fork},
		{"suspend", t.suspend},
		{"resume", t.resume},
	} {
		if err = s.run(ctx, report); err != nil {
			break
		}
	}
	if len(t.made) == 0 {
		return err
	}
	ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), deleteDeadline)
	defer cancel()
	return errors.Join(err, step{"delete", t.deleteAll}.run(ctx, report))
}

func (s step) run(ctx context.Context, report func(Result)) error {
	began := time.Now()
	detail, err := s.do(ctx)
	result := Result{Name: s.name, Status: "ok", Seconds: time.Since(began).Seconds(), Detail: detail}
	if err != nil {
		result.Status = "failed"
		result.Detail = apierr.Message(err)
	}
	report(result)
	return err
}

func (t *trial) create(ctx context.Context) (string, error) {
	sb, err := t.api.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{
		Ttl:    durationpb.New(deadline),
		Labels: map[string]string{"airlock": "verify"},
	})
	if err != nil {
		return "", err
	}
	t.made = append(t.made, sb.Id)
	how := "with KVM"
	if sb.Emulated {
		how = "emulated, which is for development only"
	}
	return fmt.Sprintf("on worker %s, under %s %s", sb.Worker, sb.Vmm, how), nil
}

func (t *trial) command(ctx context.Context) (string, error) {
	return "", t.wantMark(ctx, t.made[0], "echo "+t.mark+" | tee "+markFile)
}

func (t *trial) wantMark(ctx context.Context, id, command string) error {
	out, err := t.api.Exec(ctx, &airlockv1.ExecRequest{SandboxId: id, Command: command})
	if err != nil {
		return err
	}
	if out.ExitCode != 0 || strings.TrimSpace(out.Stdout) != t.mark {
		return fmt.Errorf("%q gave status %d and %.200q", command, out.ExitCode, out.Stdout+out.Stderr)
	}
	return nil
}

func (t *trial) refusal(ctx context.Context) (string, error) {
	out, err := t.api.Exec(ctx, &airlockv1.ExecRequest{SandboxId: t.made[0], Argv: []string{"getent", "hosts", refusedHost}})
	if err != nil {
		return "", err
	}
	// A lookup also fails where there is no egress gateway at all, but then nothing gives a reason.
	if out.ExitCode == 0 || len(out.Refused) == 0 {
		return "", fmt.Errorf("the egress gateway did not refuse a lookup of %s", refusedHost)
	}
	return out.Refused[0].Reason, nil
}

func (t *trial) fork(ctx context.Context) (string, error) {
	forked, err := t.api.ForkSandbox(ctx, &airlockv1.ForkSandboxRequest{Id: t.made[0]})
	if err != nil {
		return "", err
	}
	child := forked.Children[0].GetSandbox()
	if child == nil {
		return "", errors.New(forked.Children[0].GetProblem().GetMessage())
	}
	t.made = append(t.made, child.Id)
	return "the child has its parent's memory", t.wantMark(ctx, child.Id, "cat "+markFile)
}

func (t *trial) suspend(ctx context.Context) (string, error) {
	_, err := t.api.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: t.made[0]})
	return "it is in the object store", err
}

func (t *trial) resume(ctx context.Context) (string, error) {
	sb, err := t.api.ResumeSandbox(ctx, &airlockv1.ResumeSandboxRequest{Id: t.made[0]})
	if err != nil {
		return "", err
	}
	return "on worker " + sb.Worker + ", with its memory", t.wantMark(ctx, sb.Id, "cat "+markFile)
}

func (t *trial) deleteAll(ctx context.Context) (string, error) {
	var failures []error
	for _, id := range t.made {
		_, err := t.api.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: id})
		failures = append(failures, err)
	}
	return "", errors.Join(failures...)
}
