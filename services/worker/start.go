package worker

import (
	"context"
	"errors"
	"log/slog"
	"maps"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/telemetry"
)

// launch brings a sandbox to RUNNING, or leaves nothing of it.
func (w *worker) launch(ctx context.Context, s *sandbox, l papers, start *fleetv1.Order_Start) {
	defer close(s.started)
	obtain := w.fromTemplate
	if start.Snapshot != nil {
		obtain = w.fromSnapshot
	}
	m, err := obtain(ctx, &l, start)

	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil {
		slog.ErrorContext(ctx, "a sandbox did not start", "error", err)
		w.pools.giveBack(s.Shape.MemoryMiB)
		s.phase, s.failure = fleetv1.SandboxStatus_START_FAILED, &airlockv1.Failure{Reason: rawtext.Encode(err.Error())}
		if _, explained := apierr.KindOf(err); explained {
			s.problem = apierr.ToProblem(err)
		}
		// A start that our own stopping cut short is left for the next worker.
		if w.life.Err() != nil {
			s.phase = fleetv1.SandboxStatus_STARTING
			return
		}
		w.finish(s)
		return
	}
	s.machine, s.PoolHit, s.TemplateDigest = m, l.PoolHit, l.TemplateDigest
	if s.phase == fleetv1.SandboxStatus_STARTING {
		s.phase = fleetv1.SandboxStatus_RUNNING
	}
	s.activity.touch()
	go w.watch(s)
}

func identityOf(start *fleetv1.Order_Start, hostname string, templateEnv map[string]string) machine.Identity {
	identity := machine.Identity{Hostname: hostname, Epoch: max(1, start.Epoch), Env: map[string]string{}}
	maps.Copy(identity.Env, templateEnv)
	maps.Copy(identity.Env, start.Env)
	maps.Copy(identity.Env, placeholders(start.Policy))
	return identity
}

// fromTemplate claims a warm VM, or failing that restores one.
func (w *worker) fromTemplate(ctx context.Context, l *papers, start *fleetv1.Order_Start) (*machine.Machine, error) {
	ctx, cancel := context.WithTimeout(ctx, originDeadline)
	defer cancel()
	sh, own := l.Shape, w.origins.Templates()[l.Shape.Template]
	stored, err := w.stored(start.Template)
	if err != nil {
		return nil, err
	}
	env := own.Env
	if l.TemplateDigest = own.Digest; stored != nil {
		sh.Template, l.TemplateDigest, env = stored.Digest, stored.Digest, stored.Env()
	}
	configure := func(ctx context.Context, m *machine.Machine) (err error) {
		if l.PoolHit {
			err = telemetry.Timed(ctx, "vmm.claim", func(ctx context.Context) error { return telemetry.Timed(ctx, "vmm.resume", m.VM().Resume) })
		}
		if err == nil {
			err = m.Trust(ctx, w.origins.Roots())
		}
		if err == nil {
			err = telemetry.Timed(ctx, "agent.configure", func(ctx context.Context) error { return m.Configure(ctx, identityOf(start, l.ID, env)) })
		}
		return err
	}
	if m := w.pools.take(sh); m != nil {
		l.PoolHit = true
		err := w.handOver(ctx, m, l, configure)
		if err == nil {
			return m, nil
		}
		slog.WarnContext(ctx, "a pooled VM was unfit", "error", err)
	}
	l.PoolHit = false
	m, err := w.origins.CloneStored(ctx, sh, stored, false)
	if err != nil {
		return nil, err
	}
	return m, w.handOver(ctx, m, l, configure)
}

func (w *worker) fromSnapshot(ctx context.Context, l *papers, start *fleetv1.Order_Start) (*machine.Machine, error) {
	fetching, end := telemetry.Phase(ctx, "snapshot.fetch")
	image, err := w.shelf.Fetch(fetching, start.Snapshot.Digest, w.keys(l.placement))
	if end(err); err != nil {
		return nil, err
	}
	l.TemplateDigest = image.Origin.TemplateDigest
	another := image.Manifest.SandboxId != l.ID
	identity := identityOf(start, "", image.Origin.TemplateEnv)
	identity.User, identity.Workdir = image.Origin.TemplateUser, image.Origin.TemplateWorkdir
	if another || start.FromDisk {
		identity.Hostname = l.ID
	}
	m, err := image.Start(ctx, l.Shape, start.FromDisk)
	if err != nil {
		return nil, err
	}
	return m, w.handOver(ctx, m, l, func(ctx context.Context, m *machine.Machine) error {
		if err := m.Moved(ctx, identity, another); err != nil {
			return err
		}
		w.giveRoots(ctx, l.ID, m)
		return nil
	})
}

// handOver makes a machine the sandbox's own, or destroys it.
func (w *worker) handOver(ctx context.Context, m *machine.Machine, l *papers, configure func(context.Context, *machine.Machine) error) error {
	deadline := startDeadline
	if l.PoolHit {
		deadline = controlDeadline // There is another way.
	}
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	// While the guest is being set up.
	served := make(chan error, 1)
	go func() {
		served <- telemetry.Timed(ctx, "egress.attach", func(context.Context) error { return w.egress.serve(l.placement, m, l.Policy.load(), l.Held) })
	}()
	err := errors.Join(configure(ctx, m), <-served)
	if err == nil {
		err = m.Keep(l)
	}
	if err != nil {
		w.egress.drop(l.placement)
		return errors.Join(err, m.Destroy())
	}
	return nil
}
