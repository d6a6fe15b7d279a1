package worker

import (
	"bytes"
	"context"
	"log/slog"
	"maps"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/credential"
)

// storedPolicy is a policy in a sandbox's record, in protobuf's wire format.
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
func (w *Worker) setPolicy(s *sandbox, p *fleetv1.Policy, env *fleetv1.Order_Env) {
	if p.Version > s.newPolicy.Load().GetVersion() {
		s.newPolicy.Store(p)
		s.policyWaits.Send()
	}
	phase, alive := w.control(s)
	defer s.control.Unlock()
	if !alive || p.Version <= s.inForce.Load().GetVersion() {
		return
	}
	// The gateway comes first, since the next worker takes a stored policy to be in force.
	if err := w.egress.serve(s.Placement, s.vm, p, s.Held); err != nil {
		s.logFailure(s.life, slog.LevelError, "a policy was not put in force", err)
		return
	}
	changed := s.sandboxRecord
	changed.Policy = storePolicy(p)
	if env != nil {
		changed.Env = env.Values
	}
	if err := s.vm.Keep(changed); err != nil {
		s.logFailure(s.life, slog.LevelError, "a policy was not stored", err)
		return
	}
	s.Policy = changed.Policy
	s.Env = changed.Env
	s.inForce.Store(p)
	if phase == fleetv1.SandboxStatus_RUNNING {
		w.updateGuest(s)
	}
}

// servingPolicies needs s.control. It gives the egress gateway each new policy while a call
// to the guest lasts, so that a guest cannot keep its old rules by being slow.
func (w *Worker) servingPolicies(s *sandbox, call func() error) error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	for {
		select {
		case err := <-done:
			return err
		case <-s.policyWaits:
		}
		if p := s.newPolicy.Load(); p.Version > s.inForce.Load().GetVersion() {
			_ = w.egress.serve(s.Placement, s.vm, p, s.Held) // setPolicy does it again, and reports a failure.
		}
	}
}

// release gives a sandbox that was held its network. It needs s.control.
func (w *Worker) release(s *sandbox) error {
	if !s.Held {
		return nil
	}
	released := s.sandboxRecord
	released.Held = false
	if err := s.vm.Keep(released); err != nil {
		return err
	}
	s.Held = false
	s.held.Store(false)
	if err := w.egress.serve(s.Placement, s.vm, s.Policy.load(), false); err != nil {
		s.logFailure(s.life, slog.LevelWarn, "a sandbox has no network until the egress gateway answers", err)
	}
	return nil
}

// updateGuest gives a running guest the variables and roots that it lacks. One
// that does not listen harms only itself. It needs s.control.
func (w *Worker) updateGuest(s *sandbox) {
	ctx, cancel := s.withPatience(s.life, controlDeadline)
	defer cancel()
	w.giveRoots(ctx, s, s.vm)
	wanted := s.wantedEnv()
	if maps.Equal(s.Variables, wanted) {
		return
	}
	_, err := agentv1.NewAgentServiceClient(s.vm.Agent()).ChangeEnv(ctx, envChange(s.Variables, wanted))
	if err == nil {
		s.Variables = wanted
		err = s.vm.Keep(s.sandboxRecord)
	}
	if err != nil {
		s.logFailure(ctx, slog.LevelWarn, "a guest's variables were not changed", err)
	}
}

// wantedEnv is all the variables that a guest's commands should get.
func (r *sandboxRecord) wantedEnv() map[string]string {
	env := map[string]string{}
	maps.Copy(env, r.TemplateEnv)
	maps.Copy(env, r.Env)
	maps.Copy(env, placeholders(r.Policy.load()))
	return env
}

func envChange(from, to map[string]string) *agentv1.ChangeEnvRequest {
	change := &agentv1.ChangeEnvRequest{Set: map[string]string{}, SetEncoded: map[string]string{}}
	for name := range from {
		if _, kept := to[name]; !kept {
			change.Unset = append(change.Unset, name)
		}
	}
	for name, value := range to {
		switch before, had := from[name]; {
		case had && before == value:
		case strings.Contains(name+value, "\x00"):
			change.SetEncoded[name] = value
		default:
			change.Set[name] = value
		}
	}
	return change
}

func (w *Worker) giveRoots(ctx context.Context, s *sandbox, vm VM) {
	if err := vm.Trust(ctx, w.origins.Roots()); err != nil {
		s.logFailure(ctx, slog.LevelWarn, "a guest did not take the new roots", err)
	}
}

// setRoots passes a change of the interception CA's roots on to running guests.
// Others get it when they next run.
func (w *Worker) setRoots(roots [][]byte) {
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
