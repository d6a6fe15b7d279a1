package main

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

func (b *bench) create(ctx context.Context) (*airlockv1.Sandbox, error) {
	return b.stack.Client.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{})
}

func (b *bench) remove(ctx context.Context, sb *airlockv1.Sandbox) error {
	return removeFrom(ctx, b.stack, sb.Id)
}

func removeFrom(ctx context.Context, stack *testenv.Stack, id string) error {
	_, err := stack.Client.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: id})
	return err
}

func runTrue(ctx context.Context, c airlockv1.ProcessServiceClient, sandbox string) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	resp, err := c.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sandbox, Argv: []string{"true"}})
	if err == nil && resp.ExitCode != 0 {
		err = fmt.Errorf("true exited with %d", resp.ExitCode)
	}
	return err
}

// each does something to all sandboxes, two at a time.
func each(all []*airlockv1.Sandbox, do func(*airlockv1.Sandbox) error) error {
	var group errgroup.Group
	group.SetLimit(2)
	for _, sb := range all {
		if sb != nil {
			group.Go(func() error { return do(sb) })
		}
	}
	return group.Wait()
}

func atOnce(n int, do func(i int) error) error {
	var group errgroup.Group
	for i := range n {
		group.Go(func() error { return do(i) })
	}
	return group.Wait()
}
