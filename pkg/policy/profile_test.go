package policy

import (
	"fmt"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
)

func TestProfilesExpand(t *testing.T) {
	profiles := map[string]*airlockv1.EgressPolicy{
		"python": {Allow: []string{"pypi.test"}, Deny: []string{"POST pypi.test"}},
		"ads":    {Allow: []string{"passthrough ads.test"}, Deny: []string{"track.test"}},
	}
	rules, err := Normalize(&airlockv1.EgressPolicy{Allow: []string{" @Python\r", "A.test", "@ads"}, Deny: []string{"@ads"}})
	if err != nil {
		t.Fatal(err)
	}
	got, err := Expand(rules, profiles)
	const want = `["a.test" "pypi.test"] ["POST pypi.test" "track.test" "ads.test"] <nil>`
	if text := fmt.Sprintf("%q %q %v", got.GetAllow(), got.GetDeny(), err); text != want {
		t.Errorf("got %s, want %s", text, want)
	}
	if _, err := Expand(rules, nil); err == nil {
		t.Error("a missing profile was left out")
	}
}

func FuzzNormalize(f *testing.F) {
	for _, seed := range []string{"@a", " @A.b-c ", "@", "@@a", "GET @a", "a.test/@scope", "passthrough a.test"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		once, err := Normalize(&airlockv1.EgressPolicy{Allow: []string{text}, Deny: []string{text}})
		if err != nil {
			return
		}
		if twice, err := Normalize(once); err != nil || !proto.Equal(once, twice) {
			t.Fatalf("%q became %v, and then %v, %v", text, once, twice, err)
		}
		profiles := map[string]*airlockv1.EgressPolicy{}
		for _, name := range ProfilesIn(once) {
			profiles[name] = &airlockv1.EgressPolicy{Allow: []string{"a.test"}}
		}
		expanded, err := Expand(once, profiles)
		if err != nil {
			t.Fatal(err)
		}
		compiled(t, &fleetv1.Policy{Rules: expanded})
	})
}

func TestApprovalPassesNoDenialAndNoCap(t *testing.T) {
	spec := &fleetv1.Policy{
		Rules: &airlockv1.EgressPolicy{Deny: []string{"denied.test", "DELETE api.test"}},
		Cap:   &airlockv1.EgressPolicy{Allow: []string{"*.test"}},
	}
	if compiled(t, spec).IfApproved().judge(asked("api.test", "GET", "/")).Allowed {
		t.Error("a sandbox that does not ask can be approved")
	}
	spec.Ask = true
	p := compiled(t, spec)
	for a, want := range map[Attempt]bool{
		asked("api.test", "GET", "/"): true, asked("api.test", "DELETE", "/"): false,
		asked("denied.test", "GET", "/"): false, asked("example.com", "GET", "/"): false,
	} {
		if p.judge(a).Allowed || p.IfApproved().judge(a).Allowed != want {
			t.Errorf("%v %v: want it refused, and with approval allowed: %t", a.Target, a.Request, want)
		}
	}
}
