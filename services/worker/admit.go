package worker

import (
	"cmp"
	"context"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// maxCalls bounds the calls in progress to one sandbox, and so the memory that
// it can tie up in us and in its agent.
const maxCalls = 1024

// Admission is one call's leave to reach a sandbox's guest.
type Admission struct {
	// End must be called when the call is over. Until then the idle rules keep away.
	End func()
	// Term ends if the sandbox may be recovered elsewhere, and the call must stop.
	Term context.Context

	sandbox *sandbox
}

// VM is the sandbox's.
func (a Admission) VM() VM { return a.sandbox.vm }

// Admit lets a call in, if this worker runs that very placement. confirmed says that the
// gateway has just found the placement in the record.
func (w *Worker) Admit(ctx context.Context, p Placement, tenant string, confirmed bool) (Admission, error) {
	a, err := w.beginCall(p, tenant)
	if err != nil {
		return Admission{}, err
	}
	if err := w.awaitConfigured(ctx, a.sandbox); err != nil {
		a.End()
		return Admission{}, err
	}
	// Without a lease, only the record can say that no other copy has taken the sandbox's place.
	if a.sandbox.inForce.Load().GetLeased() && !confirmed {
		w.awaitHeard()
		a.Term = w.lease.Term()
	}
	if a.Term.Err() != nil {
		a.End()
		return Admission{}, apierr.Unconfirmed.New("worker %s has lost contact with the scheduler", w.config.Name)
	}
	return a, nil
}

func (w *Worker) beginCall(p Placement, tenant string) (Admission, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	s := cmp.Or(w.ended[p], w.sandboxes[p.ID])
	switch {
	case s == nil || s.Placement != p || s.Tenant != tenant:
		return Admission{}, apierr.StaleRoute.New("worker %s does not hold sandbox %s", w.config.Name, p.ID)
	case s.phase == fleetv1.SandboxStatus_PAUSED:
		return Admission{}, apierr.Asleep.New("sandbox %s is paused", s.ID)
	case s.rebooted && s.ending == "" && w.sandboxes[p.ID] == nil:
		// The record may not know yet, and a wake finds it out.
		return Admission{}, apierr.Asleep.New("sandbox %s is restarting", s.ID)
	case s.phase != fleetv1.SandboxStatus_RUNNING:
		return Admission{}, apierr.StaleRoute.New("sandbox %s is not running: %s", s.ID, s.whyNotRunning())
	case s.held.Load():
		// The record may have given this start up, and then what a call wrote here would be lost.
		return Admission{}, apierr.Asleep.New("sandbox %s has not been told to run yet", s.ID)
	}
	calls, end := s.activity.begin()
	if calls > maxCalls {
		end()
		return Admission{}, apierr.LimitReached.New("sandbox %s has %d calls in progress; let some finish", s.ID, maxCalls)
	}
	return Admission{End: end, sandbox: s, Term: context.Background()}, nil
}
