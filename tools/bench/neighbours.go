package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"syscall"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/daemon"
)

// settleTime lets a flood reach its full rate, or die away.
const settleTime = 3 * time.Second

// floods are what each of a noisy guest's vCPUs repeats.
var floods = []struct{ name, script string }{
	{"spins", ":"},
	{"floods its disk", "dd if=/dev/zero of=/root/flood$i bs=1M count=256 oflag=direct conv=notrunc status=none || exit"},
	{"floods the network", "curl -fsS -o /dev/null http://bench.test/ && head -c 64M /dev/zero | curl -fsS -T - http://bench.test/ || exit"},
}

// neighbours times a command beside a guest that has a vCPU for each of the host's cores, and uses them all.
func (b *bench) neighbours(ctx context.Context) error {
	server, err := b.mocks.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.Method == http.MethodGet {
			writeBulk(w)
		}
	}), func(string) {})
	if err != nil {
		return err
	}
	defer server.Close()
	if err := b.stack.FillPool(ctx, 0); err != nil {
		return err
	}
	quiet, err := b.create(ctx)
	if err != nil {
		return err
	}
	noisy, err := b.stack.Client.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{
		Cpus:   new(int32(min(runtime.NumCPU(), 8))),
		Egress: &airlockv1.EgressPolicy{Allow: []string{"bench.test"}},
	})
	if err != nil {
		return err
	}
	const alone, rounds = "a command beside an idle guest", 3
	got, cores := new(samples), map[string][]float64{}
	for range rounds {
		for _, flood := range floods {
			b.timeCommands(ctx, quiet.Id, alone, got)
			err := b.whileRunning(ctx, noisy, flood.script, func() {
				before, start := b.cpuTime(ctx, noisy.Id), time.Now()
				b.timeCommands(ctx, quiet.Id, "beside one that "+flood.name, got)
				cores[flood.name] = append(cores[flood.name], float64(b.cpuTime(ctx, noisy.Id)-before)/float64(time.Since(start)))
			})
			if err != nil {
				return err
			}
		}
	}
	base := b.report.addAll(got, alone)[alone]
	for _, flood := range floods {
		name := "beside one that " + flood.name
		b.report.add("the guest that "+flood.name, "cores", cores[flood.name])
		beside := b.report.addAll(got, name)[name]
		b.report.atMost("neighbours: "+name+" / idle", beside.P50/base.P50, 2)
		b.report.atMost("neighbours: the same at p90", beside.P90/base.P90, 2)
	}
	b.report.atMost("neighbours: failures", got.failures(), 0)
	return errors.Join(b.remove(ctx, quiet), b.remove(ctx, noisy))
}

// cpuTime shows that a flood has not stalled. A failure gives zero, and so a figure that stands out.
func (b *bench) cpuTime(ctx context.Context, sandbox string) time.Duration {
	usage, _ := b.stack.Client.GetUsage(ctx, &airlockv1.GetUsageRequest{SandboxId: sandbox})
	return usage.GetCpuTime().AsDuration()
}

// timeCommands runs one that needs the CPU and the disk.
func (b *bench) timeCommands(ctx context.Context, sandbox, name string, into *samples) {
	for i := 0; i < 50 && daemon.Sleep(ctx, 50*time.Millisecond); i++ {
		start := time.Now()
		resp, err := b.stack.Client.Exec(ctx, &airlockv1.ExecRequest{
			SandboxId: sandbox, Argv: []string{"dd", "if=/etc/passwd", "of=/root/copy", "conv=fsync"},
		})
		if err == nil && resp.ExitCode != 0 {
			err = errors.New(resp.Stderr)
		}
		into.note(name, start, err)
	}
}

// whileRunning repeats a script on each vCPU, and fails if any of those loops has ended before measure has.
func (b *bench) whileRunning(ctx context.Context, sb *airlockv1.Sandbox, script string, measure func()) error {
	c := b.stack.Client
	loops := fmt.Sprintf("for i in $(seq %d); do while :; do %s; done & done; wait -n", sb.Cpus, script)
	p, err := c.StartProcess(ctx, &airlockv1.StartProcessRequest{SandboxId: sb.Id, Command: loops})
	if err != nil {
		return err
	}
	daemon.Sleep(ctx, settleTime)
	measure()
	if p, err = c.GetProcess(ctx, &airlockv1.GetProcessRequest{SandboxId: sb.Id, ProcessId: p.Id}); err != nil {
		return err
	}
	if p.Exit != nil {
		return fmt.Errorf("%q ended early: %v", script, p.Exit)
	}
	if _, err := c.SignalProcess(ctx, &airlockv1.SignalProcessRequest{SandboxId: sb.Id, ProcessId: p.Id}); err != nil {
		return err
	}
	// What comes next is timed as beside an idle guest.
	_, err = c.WaitProcess(ctx, &airlockv1.WaitProcessRequest{SandboxId: sb.Id, ProcessId: p.Id})
	syscall.Sync()
	daemon.Sleep(ctx, settleTime)
	return err
}
