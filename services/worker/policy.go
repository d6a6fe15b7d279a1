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
)

// storedPolicy is a policy in a lease, in protobuf's wire format.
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
	<-s.started
	s.control.Lock()
	defer s.control.Unlock()
	if w.phaseOf(s) != fleetv1.SandboxStatus_RUNNING || p.Version <= s.policyVersion.Load() {
		return
	}
	l := s.lease
	before := s.Policy.load()
	l.Policy = storePolicy(p)
	err := s.machine.Keep(l)
	if err == nil {
		err = w.egress.serve(s.placement, s.machine, p)
	}
	if err != nil {
		slog.Error("a policy was not put in force", "sandbox", s.ID, "error", err)
		return
	}
	s.Policy = l.Policy
	s.policyVersion.Store(p.Version)
	if maps.Equal(before.Variables, p.Variables) {
		return
	}
	// A guest that does not listen harms only itself: placeholders are worth nothing.
	ctx, cancel := context.WithTimeout(w.life, controlDeadline)
	defer cancel()
	change := &agentv1.ChangeEnvRequest{Set: placeholders(p), Unset: slices.Collect(maps.Keys(before.Variables))}
	if _, err := agentv1.NewAgentServiceClient(s.machine.Agent()).ChangeEnv(ctx, change); err != nil {
		slog.Warn("a guest's variables were not changed", "sandbox", s.ID, "error", err)
	}
}

// setRoots passes a change of the interception CA's roots on to running guests.
// Warm ones get it when they are claimed.
func (w *worker) setRoots(roots [][]byte) {
	if len(roots) == 0 || slices.EqualFunc(w.pools.roots(), roots, bytes.Equal) {
		return
	}
	w.pools.trusted.Store(&roots)
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.sandboxes {
		go func() {
			<-s.started
			ctx, cancel := context.WithTimeout(w.life, startDeadline)
			defer cancel()
			if s.machine != nil && s.machine.Trust(ctx, w.pools.roots()) != nil {
				slog.Warn("a guest did not take the new roots", "sandbox", s.ID)
			}
		}()
	}
}
