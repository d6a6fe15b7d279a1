package controlplane

import (
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// A sandbox that takes a profile up while that is changed or deleted either has its latest rules, or is refused.
func TestProfilesAndSandboxesChangeTogether(t *testing.T) {
	p := startPlane(t, 2)
	ctx := t.Context()
	set := func(name, rule string) error {
		rules := &airlockv1.EgressPolicy{Allow: []string{rule}}
		_, err := p.api.SetEgressProfile(ctx, &airlockv1.SetEgressProfileRequest{Name: name, Rules: rules})
		return err
	}
	for round := range 10 {
		name, wanted := fmt.Sprint("p", round), fmt.Sprint("new", round, ".test")
		check(t, set(name, "old.test"))
		ids := []string{p.create(&airlockv1.CreateSandboxRequest{}), ""}
		var deleted bool
		var errs [3]error
		var calls sync.WaitGroup
		calls.Go(func() {
			_, errs[0] = p.api.UpdateEgressRules(ctx, &airlockv1.UpdateEgressRulesRequest{SandboxId: ids[0], Allow: []string{"@" + name}})
		})
		calls.Go(func() {
			var made *airlockv1.Sandbox
			made, errs[1] = p.api.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{Egress: &airlockv1.EgressPolicy{Allow: []string{"@" + name}}})
			ids[1] = made.GetId()
		})
		calls.Go(func() {
			if round%2 == 0 {
				errs[2] = set(name, wanted)
				return
			}
			wanted = "old.test"
			_, err := p.api.DeleteEgressProfile(ctx, &airlockv1.DeleteEgressProfileRequest{Name: name})
			if deleted = err == nil; !apierr.ProfileInUse.Has(err) {
				errs[2] = err
			}
		})
		calls.Wait()
		check(t, errs[2])
		for i, id := range ids {
			if deleted {
				equal(t, "a deleted profile is refused", apierr.NoProfile.Has(errs[i]), true)
				continue
			}
			check(t, errs[i])
			equal(t, "its worker has "+wanted, slices.Contains(p.worker.vm(id).policy.GetRules().GetAllow(), wanted), true)
		}
	}
}
