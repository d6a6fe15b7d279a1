package main

import (
	"context"
	"errors"
	"time"

	"github.com/prometheus/procfs"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/daemon"
)

// use is the resident memory and the CPU time of some processes.
func use(processes []*confine.Process) (residentMiB, seconds float64, err error) {
	for _, p := range processes {
		proc, err := procfs.NewProc(p.PID())
		if err != nil {
			return 0, 0, err
		}
		status, err1 := proc.NewStatus()
		stat, err2 := proc.Stat()
		if err := errors.Join(err1, err2); err != nil {
			return 0, 0, err
		}
		residentMiB, seconds = residentMiB+float64(status.RssAnon)/mib, seconds+stat.CPUTime()
	}
	return residentMiB, seconds, nil
}

// load is the share of a core that each group of processes takes over half a minute, in percent.
func load(ctx context.Context, groups ...[]*confine.Process) (percent []float64, err error) {
	const window = 30 * time.Second
	percent = make([]float64, len(groups))
	for _, sign := range []float64{-1, 1} {
		for i, group := range groups {
			_, seconds, failed := use(group)
			percent[i], err = percent[i]+sign*100*seconds/window.Seconds(), errors.Join(err, failed)
		}
		if sign < 0 {
			daemon.Sleep(ctx, window)
		}
	}
	return percent, err
}

// idle measures what many sandboxes cost the services, running and then paused.
func (b *bench) idle(ctx context.Context) (err error) {
	var ours, vmms []*confine.Process
	for _, name := range services {
		p, err := b.stack.Service(name)
		if ours = append(ours, p); err != nil {
			return err
		}
	}
	views, err := b.stack.ViewServer()
	if err != nil {
		return err
	}
	ours = append(ours, views)
	err = b.stack.FillPool(ctx, 0)
	empty, err1 := load(ctx, ours)
	before, _, err2 := use(ours)
	if err := errors.Join(err, err1, err2); err != nil {
		return err
	}
	all := make([]*airlockv1.Sandbox, b.scaled(200))
	defer func() {
		err = errors.Join(err, each(all, func(sb *airlockv1.Sandbox) error { return b.remove(ctx, sb) }))
	}()
	for i := range all {
		if all[i], err = b.create(ctx); err != nil {
			return err
		}
		vmm, err := b.stack.VMM(all[i].Id)
		if vmms = append(vmms, vmm); err != nil || runTrue(ctx, b.stack.Client, all[i].Id) != nil {
			return errors.Join(errors.New("a sandbox did not run true"), err)
		}
	}
	running, err0 := load(ctx, ours, vmms)
	after, _, err1 := use(ours)
	theirs, _, err2 := use(vmms)
	err = each(all, func(sb *airlockv1.Sandbox) error {
		return failure(b.stack.Client.PauseSandbox(ctx, &airlockv1.PauseSandboxRequest{Id: sb.Id}))
	})
	paused, err3 := load(ctx, ours, vmms)
	if err := errors.Join(err, err0, err1, err2, err3); err != nil {
		return err
	}
	n := float64(len(all))
	b.report.add("idle: private memory of a VMM and its guest", "MiB", []float64{theirs / n})
	b.report.add("idle: all VMMs' CPU", "% of a core", running[1:])
	b.report.add("idle: the services' CPU", "% of a core", running[:1])
	b.report.atMost("idle: the services' memory per sandbox, MiB", (after-before)/n, 2)
	b.report.atMost("paused: all VMMs' CPU, % of a core", paused[1], 1)
	b.report.atMost("paused: the services' CPU beyond that with none, % of a core", paused[0]-empty[0], 1)
	return nil
}
