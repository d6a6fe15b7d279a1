package main

import (
	"context"
	"fmt"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func (b *bench) create(ctx context.Context) (*airlockv1.Sandbox, error) {
	sb, err := b.stack.Client.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{})
	if b.report.VMM = sb.GetVmm(); sb.GetEmulated() {
		b.report.VMM += ", emulated"
	}
	return sb, err
}

func (b *bench) remove(ctx context.Context, sb *airlockv1.Sandbox) error {
	_, err := b.stack.Client.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: sb.Id})
	return err
}

func runTrue(ctx context.Context, c airlockv1.ProcessServiceClient, sandbox string) error {
	resp, err := c.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sandbox, Argv: []string{"true"}})
	if err == nil && resp.ExitCode != 0 {
		err = fmt.Errorf("true exited with %d", resp.ExitCode)
	}
	return err
}

// creates arrive at one a second, while the pool refills. Each counts as the hit
// or miss that its answer says it was.
func (b *bench) creates(ctx context.Context) error {
	created, commanded := map[bool][]float64{}, map[bool][]float64{}
	for _, phase := range []struct{ pool, n int }{{4, b.samples}, {0, max(1, b.samples/3)}} {
		if err := b.stack.FillPool(ctx, int32(phase.pool)); err != nil {
			return err
		}
		arrivals := time.Tick(time.Second)
		for range phase.n {
			<-arrivals
			start := time.Now()
			sb, err := b.create(ctx)
			if err != nil {
				return err
			}
			created[sb.PoolHit] = append(created[sb.PoolHit], millisSince(start))
			if err := runTrue(ctx, b.stack.Client, sb.Id); err != nil {
				return err
			}
			commanded[sb.PoolHit] = append(commanded[sb.PoolHit], millisSince(start))
			if err := b.remove(ctx, sb); err != nil {
				return err
			}
		}
	}
	create := b.report.add("create, pool hit", "ms", created[true])
	first := b.report.add("create and first true, pool hit", "ms", commanded[true])
	b.report.add("create, pool miss", "ms", created[false])
	b.report.add("create and first true, pool miss", "ms", commanded[false])

	runs, err := timeDocker(ctx, b.dir+"/docker", b.samples)
	if err != nil {
		b.report.Missing = append(b.report.Missing, "Docker: "+err.Error())
	}
	docker := b.report.add("docker run --rm IMAGE true", "ms", runs)
	b.report.atMost("pooled create / docker run", create/docker, 0.05)
	b.report.atMost("pooled create and first true / docker run", first/docker, 0.25)
	return ctx.Err()
}
