package worker

import (
	"context"
	"maps"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/shape"
)

// tombstoneLife is far longer than a message can be delayed.
const tombstoneLife = 10 * time.Minute

type tombstone struct {
	status *fleetv1.SandboxStatus
	at     time.Time
}

// obey carries out an order, which may be late or a repeat.
func (w *worker) obey(order *fleetv1.Order) *fleetv1.SandboxStatus {
	p := placement{order.SandboxId, order.Generation}
	s := w.lookUp(p, order)
	if s != nil {
		switch order.Action.(type) {
		case *fleetv1.Order_Start_:
			<-s.started
		case *fleetv1.Order_Destroy_:
			w.destroy(s)
		case *fleetv1.Order_Quarantine_:
			w.quarantine(s)
		case *fleetv1.Order_SetPolicy:
			w.setPolicy(s, order.GetSetPolicy())
		case *fleetv1.Order_Confirm_:
			w.readmit(s)
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if s != nil {
		return s.status()
	}
	if t, ok := w.finished[p]; ok && order.GetDestroy() == nil {
		return t.status
	}
	return absent(p)
}

func absent(p placement) *fleetv1.SandboxStatus {
	return &fleetv1.SandboxStatus{SandboxId: p.ID, Generation: p.Generation, Phase: fleetv1.SandboxStatus_ABSENT}
}

// lookUp finds the placement's sandbox, and begins it if the order says to.
func (w *worker) lookUp(p placement, order *fleetv1.Order) *sandbox {
	w.mu.Lock()
	defer w.mu.Unlock()
	if s := w.sandboxes[p.ID]; s != nil {
		if s.placement != p {
			return nil
		}
		return s
	}
	if _, over := w.finished[p]; over {
		return nil
	}
	if order.GetDestroy() != nil {
		// The order to start it may still be on its way.
		w.finished[p] = tombstone{absent(p), time.Now()}
	}
	start := order.GetStart()
	if start == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(w.life, startDeadline)
	s := &sandbox{started: make(chan struct{}), cancel: cancel, phase: fleetv1.SandboxStatus_STARTING}
	s.lease = lease{placement: p, Tenant: start.Tenant, Shape: shape.FromProto(start.Shape), Policy: storePolicy(start.Policy)}
	s.policyVersion.Store(start.Policy.GetVersion())
	s.TemplateDigest = w.origins.Templates()[s.Shape.Template].Digest
	w.sandboxes[p.ID] = s
	w.pools.reserve(s.Shape.MemoryMiB)
	go w.launch(ctx, s, start.Env)
	return s
}

// finish replaces a sandbox by its tombstone. The caller holds w.mu.
func (w *worker) finish(s *sandbox) {
	delete(w.sandboxes, s.ID)
	w.finished[s.placement] = tombstone{s.status(), time.Now()}
}

func (w *worker) forgetOldTombstones() {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.finished, func(_ placement, t tombstone) bool { return time.Since(t.at) > tombstoneLife })
}

// status needs worker.mu.
func (s *sandbox) status() *fleetv1.SandboxStatus {
	return &fleetv1.SandboxStatus{
		SandboxId: s.ID, Generation: s.Generation, Phase: s.phase, PolicyVersion: s.policyVersion.Load(),
		PoolHit: s.PoolHit, TemplateDigest: s.TemplateDigest, Failure: s.failure,
	}
}
