package worker

import (
	"bytes"
	"context"
	"log/slog"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/machine"
)

// storedPolicy is a policy among the papers, in protobuf's wire format.
type storedPolicy []byte

func storePolicy(p *fleetv1.Policy) storedPolicy {
	data, _ := proto.Marshal(p) // It has just been unmarshalled.
	return data
}

// load gives a policy that allows nothing, should it be damaged.
func (s storedPolicy) load() *fleetv1.Policy {
	p := new(fleetv1.Policy)
	if proto.Unmarshal(s, p) != nil {
		return new(fleetv1.Policy)
	}
	return p
}

func placeholders(p *fleetv1.Policy) map[string]string {
	env := map[string]string{}
	for variable, secret := range p.GetVariables() {
		env[variable] = credential.Placeholder(secret)
	}
	return env
}

// setPolicy counts a policy as in force only once the gateway has it. Until then
// the scheduler sends it again.
func (w *worker) setPolicy(s *sandbox, p *fleetv1.Policy) {
	phase, alive := w.control(s)
	defer s.control.Unlock()
	if !alive || p.Version <= s.inForce.Load().GetVersion() {
		return
	}
	l := s.papers
	l.Policy = storePolicy(p)
	err := s.machine.Keep(l)
	if err == nil {
		err = w.egress.serve(s.placement, s.machine, p, s.Held)
	}
	if err != nil {
		slog.Error("a policy was not put in force", "sandbox", s.ID, "error", err)
		return
	}
	s.Policy = l.Policy
	s.inForce.Store(p)
	if phase == fleetv1.SandboxStatus_RUNNING {
		w.updateGuest(s)
	}
}

// release gives a sandbox that was held its network. It needs s.control.
func (w *worker) release(s *sandbox) error {
	if !s.Held {
		return nil
	}
	released := s.papers
	released.Held = false
	if err := s.machine.Keep(released); err != nil {
		return err
	}
	s.Held = false
	s.held.Store(false)
	if err := w.egress.serve(s.placement, s.machine, s.Policy.load(), false); err != nil {
		slog.Warn("a sandbox has no network until the egress gateway answers", "sandbox", s.ID, "error", err)
	}
	return nil
}

// updateGuest gives a running guest the placeholders and roots that it lacks. One
// that does not listen harms only itself. It needs s.control.
func (w *worker) updateGuest(s *sandbox) {
	ctx, cancel := context.WithTimeout(s.life, controlDeadline)
	defer cancel()
	w.giveRoots(ctx, s.ID, s.machine)
	wanted := placeholders(s.Policy.load())
	if maps.Equal(s.Variables, wanted) {
		return
	}
	_, err := agentv1.NewAgentServiceClient(s.machine.Agent()).ChangeEnv(ctx, &agentv1.ChangeEnvRequest{Set: wanted, Unset: slices.Collect(maps.Keys(s.Variables))})
	if err == nil {
		s.Variables = wanted
		err = s.machine.Keep(s.papers)
	}
	if err != nil {
		slog.Warn("a guest's variables were not changed", "sandbox", s.ID, "error", err)
	}
}

func (w *worker) giveRoots(ctx context.Context, id string, m *machine.Machine) {
	if err := m.Trust(ctx, w.origins.Roots()); err != nil {
		slog.Warn("a guest did not take the new roots", "sandbox", id, "error", err)
	}
}

// setRoots passes a change of the interception CA's roots on to running guests.
// Others get it when they next run.
func (w *worker) setRoots(roots [][]byte) {
	if len(roots) == 0 || slices.EqualFunc(w.origins.Roots(), roots, bytes.Equal) {
		return
	}
	w.origins.SetRoots(roots)
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.sandboxes {
		go func() {
			phase, _ := w.control(s)
			defer s.control.Unlock()
			if phase == fleetv1.SandboxStatus_RUNNING {
				w.updateGuest(s)
			}
		}()
	}
}
