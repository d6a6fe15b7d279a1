package worker

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/telemetry"
)

// launch brings a sandbox to RUNNING, or leaves nothing of it. record is its own copy to fill in.
func (w *Worker) launch(ctx context.Context, s *sandbox, record sandboxRecord, start *fleetv1.Order_Start) {
	defer close(s.started)
	vm, err := w.obtainVM(ctx, s, &record, start)
	if s.life.Err() == nil && (err != nil || record.OwedEpoch == 0) {
		w.fitness.noteStart(err)
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil {
		s.logFailure(ctx, slog.LevelError, "a sandbox did not start", err)
		w.failStart(s, err)
		return
	}
	s.vm = vm
	s.PoolHit = record.PoolHit
	s.TemplateDigest = record.TemplateDigest
	s.TemplateEnv = record.TemplateEnv
	s.Variables = record.Variables
	s.WarmStart = record.WarmStart
	s.OwedEpoch = record.OwedEpoch
	s.beforeAnyOrder(func() { w.finishClaim(ctx, s) })
	if s.phase == fleetv1.SandboxStatus_STARTING {
		s.phase = fleetv1.SandboxStatus_RUNNING
	}
	s.activity.touch()
	go w.watch(s)
}

// failStart needs w.mu.
func (w *Worker) failStart(s *sandbox, why error) {
	w.pools.giveBack(s.Shape.MemoryMiB)
	// A start that our own stopping cut short is left for the next worker.
	if w.life.Err() != nil {
		s.phase = fleetv1.SandboxStatus_STARTING
		return
	}
	s.phase = fleetv1.SandboxStatus_START_FAILED
	s.failure = &airlockv1.Failure{Reason: rawtext.Encode(why.Error())}
	if _, explained := apierr.KindOf(why); explained {
		s.problem = apierr.ToProblem(why)
	}
	w.finish(s)
}

func (w *Worker) obtainVM(
	ctx context.Context, s *sandbox, record *sandboxRecord, start *fleetv1.Order_Start,
) (_ VM, err error) {
	defer daemon.Recover(ctx, "start", &err)
	switch {
	case w.leaving.Load():
		return nil, apierr.Unavailable.New("worker %s is stopping; try again", w.config.Name)
	case w.egress.hung.Load():
		return nil, errEgressHung
	case start.Snapshot != nil || start.Shared != nil || start.KeptDisk != 0:
		return w.fromSnapshot(ctx, s, record, start)
	}
	return w.fromTemplate(ctx, s, record, start)
}

// giveIdentity notes the variables that the guest is about to get.
func (r *sandboxRecord) giveIdentity(start *fleetv1.Order_Start, templateEnv map[string]string) machine.Identity {
	r.TemplateEnv = templateEnv
	r.Variables = r.wantedEnv()
	return r.identity(max(1, start.Epoch))
}

// fromTemplate claims a warm VM, or failing that restores one.
func (w *Worker) fromTemplate(
	ctx context.Context, s *sandbox, record *sandboxRecord, start *fleetv1.Order_Start,
) (VM, error) {
	ctx, cancel := context.WithTimeout(ctx, originDeadline)
	defer cancel()
	stored, err := w.origins.Decode(start.Template)
	if err != nil {
		return nil, err
	}
	sh := record.Shape
	source := w.origins.Templates()[sh.Template]
	if stored != nil {
		sh.Template = stored.Digest
		source = origin.Template{Digest: stored.Digest, Env: stored.Env()}
	}
	record.TemplateDigest = source.Digest
	identity := record.giveIdentity(start, source.Env)

	setUp := func(ctx context.Context, vm VM) error {
		if err := w.configure(ctx, vm, identity); err != nil {
			return err
		}
		return w.setUpVolumes(ctx, s, vm, start.Volumes, false)
	}
	if vm := w.pools.take(sh); vm != nil {
		record.PoolHit = true
		// A pooled VM gets a short wait, because a fresh restore can replace it.
		err := w.handOver(ctx, controlDeadline, vm, record, func(ctx context.Context) error {
			resume := func(ctx context.Context) error { return telemetry.Timed(ctx, "vmm.resume", vm.Resume) }
			if err := telemetry.Timed(ctx, "vmm.claim", resume); err != nil {
				return err
			}
			// Mounting can fail, which the caller must hear.
			if len(start.Volumes) > 0 {
				return setUp(ctx, vm)
			}
			record.OwedEpoch = identity.Epoch
			return nil
		})
		if err == nil || ctx.Err() != nil || w.egress.hung.Load() {
			return vm, err
		}
		s.logFailure(ctx, slog.LevelWarn, "a pooled VM was unfit", err)
	}
	record.PoolHit = false
	record.OwedEpoch = 0
	vm, err := w.origins.Start(ctx, sh, stored)
	if err != nil {
		return nil, err
	}
	return vm, w.handOver(ctx, startDeadline, vm, record, func(ctx context.Context) error {
		return setUp(ctx, vm)
	})
}

func (w *Worker) configure(ctx context.Context, vm VM, identity machine.Identity) error {
	if err := vm.Trust(ctx, w.origins.Roots()); err != nil {
		return err
	}
	return telemetry.Timed(ctx, "agent.configure", func(ctx context.Context) error { return vm.Configure(ctx, identity) })
}

// restore gives a VM from a snapshot, or one that has booted on a kept disk.
func (w *Worker) restore(ctx context.Context, record *sandboxRecord, start *fleetv1.Order_Start) (Restored, error) {
	if start.KeptDisk == 0 {
		return w.snapshots.Restore(ctx, record.Placement, RestoreRequest{
			Digest:   start.Snapshot.GetDigest(),
			Shared:   sharedName(start.Shared.GetSandboxId(), start.Shared.GetTicket()),
			Shape:    record.Shape,
			FromDisk: start.FromDisk,
		})
	}
	disk, err := w.keptDisk(Placement{ID: record.ID, Generation: start.KeptDisk})
	if err != nil {
		return Restored{}, err
	}
	return w.snapshots.BootDisk(ctx, record.Placement, disk, record.Shape)
}

func (w *Worker) fromSnapshot(
	ctx context.Context, s *sandbox, record *sandboxRecord, start *fleetv1.Order_Start,
) (VM, error) {
	restored, err := w.restore(ctx, record, start)
	if err != nil {
		return nil, err
	}
	vm := restored.VM
	record.TemplateDigest = restored.Origin.TemplateDigest
	identity := record.giveIdentity(start, restored.Origin.TemplateEnv)
	identity.User = restored.Origin.TemplateUser
	identity.Workdir = restored.Origin.TemplateWorkdir
	another := restored.SandboxID != record.ID
	booted := start.FromDisk || start.KeptDisk != 0
	if !another && !booted {
		identity.Hostname = ""
	}
	return vm, w.handOver(ctx, startDeadline, vm, record, func(ctx context.Context) error {
		if err := vm.Moved(ctx, identity, another); err != nil {
			return err
		}
		w.giveRoots(ctx, s, vm)
		if err := s.growToShape(ctx, vm, record.Shape.DiskMiB, start.MustGrow); err != nil {
			return err
		}
		if err := w.setUpVolumes(ctx, s, vm, start.Volumes, booted); err != nil || !booted {
			return err
		}
		return prepareBoot(ctx, vm, record, cmp.Or(restored.Origin.TemplateStart, start.WarmStart))
	})
}

// handOver makes a VM the sandbox's own, or destroys it. The VM gets its network while setUp runs.
func (w *Worker) handOver(
	ctx context.Context, deadline time.Duration, vm VM, record *sandboxRecord, setUp func(context.Context) error,
) error {
	ctx, cancel := context.WithTimeout(ctx, deadline)
	defer cancel()
	w.snapshots.Serve(record.Placement, vm)
	vm.ChargeRepliesTo(w.arriving.Account(record.Tenant, record.ID))
	served := make(chan error, 1)
	p, policy, held := record.Placement, record.Policy.load(), record.Held
	go func() {
		served <- telemetry.Timed(ctx, "egress.attach", func(context.Context) error {
			return w.egress.serve(p, vm, policy, held)
		})
	}()
	err := errors.Join(setUp(ctx), <-served)
	if err == nil {
		err = vm.Keep(record)
	}
	if err != nil {
		w.egress.drop(record.Placement)
		if fault := vm.Fault(); fault != nil {
			return cmp.Or(vm.Destroy(), fault)
		}
		return errors.Join(err, vm.Destroy())
	}
	return nil
}
