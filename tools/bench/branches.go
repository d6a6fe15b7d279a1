package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const (
	branchCount  = 10
	workspaceMiB = 2048
	// tryScript changes one of the workspace's files, and reads another.
	tryScript = "echo changed >>/root/work/1; head -c 1M /root/work/2 | wc -c"
)

// contender is a way to keep workspaces, each of which has a name.
type contender interface {
	// fill makes one with the files.
	fill(ctx context.Context) (string, error)
	branch(ctx context.Context, from string) ([]string, error)
	run(ctx context.Context, name, script string) error
	remove(ctx context.Context, name string) error
	suspend(ctx context.Context, name string) error
	resume(ctx context.Context, name string) error
}

// realWork is what an agent does that tries ten ways to fix something, and keeps one.
func (b *bench) realWork(ctx context.Context) error {
	if err := b.stack.FillPool(ctx, 0); err != nil {
		return err
	}
	if err := b.measureBranches(ctx, "Airlock", ourWorkspaces{b}); err != nil {
		return err
	}
	docker, err := b.startDocker(ctx,
		"/bin/sh", "/bin/sleep", "/bin/head", "/bin/cat", "/bin/mkdir", "/bin/seq", "/bin/rm", "/bin/sync", "/bin/wc")
	for _, peer := range [][2]string{{"Docker", "runc"}, {"gVisor", "runsc"}} {
		b.peer(peer[0], func() error { return b.measureBranches(ctx, peer[0], &containers{docker, peer[1], 0}) }, err)
	}
	return nil
}

func (b *bench) measureBranches(ctx context.Context, who string, c contender) error {
	var order []string
	figures := map[string][]float64{}
	for range max(1, b.samples/10) {
		order = nil
		err := branchOnce(ctx, c, func(what string, value float64) {
			order = append(order, what)
			figures[what] = append(figures[what], value)
		})
		if err != nil {
			return err
		}
	}
	for _, what := range order {
		unit := "ms"
		if what == written || what == held {
			unit = "MiB"
		}
		b.report.add(who+": "+what, unit, figures[what])
	}
	return nil
}

const written, held = "written to disk", "memory for ten branches"

func branchOnce(ctx context.Context, c contender, note func(string, float64)) error {
	parent, err := c.fill(ctx)
	if err != nil {
		return err
	}
	before, err := readHost()
	if err != nil {
		return err
	}
	var branches []string
	var total float64
	step := func(what string, do func() error) {
		if err == nil {
			start := time.Now()
			err = do()
			note(what, millisSince(start))
			total += millisSince(start)
		}
	}
	step("branch ten ways", func() (err error) {
		branches, err = c.branch(ctx, parent)
		return err
	})
	step("change a file and run a command in each", func() error {
		return atOnce(branchCount, func(i int) error { return c.run(ctx, branches[i], tryScript) })
	})
	peak, unread := readHost()
	step("keep one", func() error {
		others := append([]string{parent}, branches[1:]...)
		return atOnce(len(others), func(i int) error { return c.remove(ctx, others[i]) })
	})
	step("suspend", func() error { return c.suspend(ctx, branches[0]) })
	step("resume and run a command", func() error {
		return errors.Join(c.resume(ctx, branches[0]), c.run(ctx, branches[0], tryScript))
	})
	after, unreadAfter := readHost()
	if err := errors.Join(err, unread, unreadAfter); err != nil {
		return err
	}
	note("in all", total)
	note(written, after.writtenMiB-before.writtenMiB)
	note(held, peak.privateMiB-before.privateMiB)
	return c.remove(ctx, branches[0])
}

// hostUse is of the whole machine, so that it counts alike for every contender.
type hostUse struct{ writtenMiB, privateMiB float64 }

func readHost() (use hostUse, _ error) {
	unix.Sync()
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return use, err
	}
	memory, err := proc.Meminfo()
	if err != nil {
		return use, err
	}
	use.privateMiB = float64(*memory.AnonPages+*memory.Shmem) / 1024
	counts, err := os.ReadFile("/proc/vmstat")
	if err != nil {
		return use, err
	}
	_, rest, _ := strings.Cut(string(counts), "\npgpgout ")
	_, err = fmt.Sscan(rest, &use.writtenMiB)
	use.writtenMiB /= 1024
	return use, err
}

type ourWorkspaces struct{ *bench }

func (o ourWorkspaces) fill(ctx context.Context) (string, error) {
	id, err := newWorkspace(ctx, o.stack.Client)
	if err != nil {
		return "", err
	}
	return id, o.run(ctx, id, fillScript(workspaceMiB))
}

func (o ourWorkspaces) branch(ctx context.Context, from string) (ids []string, _ error) {
	resp, err := o.stack.Client.ForkSandbox(ctx, &airlockv1.ForkSandboxRequest{Id: from, Count: new(int32(branchCount))})
	for _, child := range resp.GetChildren() {
		ids = append(ids, child.GetSandbox().GetId())
		err = errors.Join(err, apierr.FromProblem(child.GetProblem()))
	}
	return ids, err
}

func (o ourWorkspaces) run(ctx context.Context, id, script string) error {
	return o.shell(ctx, o.stack.Client, id, script)
}

func (o ourWorkspaces) remove(ctx context.Context, id string) error {
	return removeFrom(ctx, o.stack, id)
}

func (o ourWorkspaces) suspend(ctx context.Context, id string) error {
	_, err := o.stack.Client.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: id})
	return err
}

func (o ourWorkspaces) resume(ctx context.Context, id string) error {
	_, err := o.stack.Client.ResumeSandbox(ctx, &airlockv1.ResumeSandboxRequest{Id: id})
	return err
}

// containers branch through an image, and stop in place of a suspend. So they keep files, and no process.
type containers struct {
	docker  func(args ...string) error
	runtime string
	rounds  int
}

func (c *containers) start(name, image string) error {
	return c.docker("run", "--detach", "--network", "none", "--shm-size", "128m", "--runtime", c.runtime,
		"--name", name, image, "sleep", "infinity")
}

func (c *containers) fill(ctx context.Context) (string, error) {
	c.rounds++
	name := fmt.Sprint(c.runtime, c.rounds)
	if err := c.start(name, "bench"); err != nil {
		return "", err
	}
	return name, c.run(ctx, name, fillScript(workspaceMiB))
}

func (c *containers) branch(_ context.Context, from string) ([]string, error) {
	if err := c.docker("commit", from, from); err != nil {
		return nil, err
	}
	names := make([]string, branchCount)
	return names, atOnce(branchCount, func(i int) error {
		names[i] = fmt.Sprint(from, "-", i)
		return c.start(names[i], from)
	})
}

func (c *containers) run(_ context.Context, name, script string) error {
	return c.docker("exec", name, "sh", "-ec", script)
}

func (c *containers) remove(_ context.Context, name string) error {
	return c.docker("rm", "--force", name)
}

func (c *containers) suspend(_ context.Context, name string) error {
	return c.docker("stop", "-t", "0", name)
}

func (c *containers) resume(_ context.Context, name string) error { return c.docker("start", name) }
