package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
)

func compiled(t testing.TB, spec *fleetv1.Policy) *Policy {
	t.Helper()
	p, err := Compile(spec)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func asked(host, method, path string) Attempt {
	return Attempt{Target{Name: host, Port: 443}, &Request{method, path}}
}

func TestSuggestionsAreTheNarrowest(t *testing.T) {
	p := compiled(t, &fleetv1.Policy{
		Rules:   &airlockv1.EgressPolicy{Allow: []string{"open.test"}, Deny: []string{"denied.test"}},
		Cap:     &airlockv1.EgressPolicy{Allow: []string{"*", "0.0.0.0/0"}, Deny: []string{"capped.test"}},
		Secrets: []*fleetv1.Policy_Secret{{Name: "KEY", Hosts: []string{"GET *.secret.test/v1"}}},
	})
	attempts := []Attempt{
		{Target: Target{Name: "looked-up.test"}},
		{Target: Target{Name: "api.test"}},
		asked("api.test", "GET", "/a"), asked("api.test", "HEAD", "/a"), asked("api.test", "GET", "/a/b"),
		asked("api.test", "POST", "/a/b"), asked("api.test", "GET", "/ab/x;y"),
		asked("odd.test", "GET", "/a/../b"), asked("odd.test", "BREW", "/pot"),
		asked("a.secret.test", "POST", "/v2"),
		{Target: Target{Name: "db.test", Port: 5432}},
		{Target: Target{Addr: netip.MustParseAddr("203.0.113.7"), Port: 22}},
		asked("open.test", "GET", "/"), asked("denied.test", "GET", "/"), asked("capped.test", "GET", "/"),
	}
	for i := range maxPaths + 1 {
		attempts = append(attempts, asked("files.test", "GET", fmt.Sprint("/packages/", i, "/x.whl")))
	}
	want := []string{
		"203.0.113.7:22", "GET a.secret.test:443/v1/", "GET api.test:443/ab/", "GET files.test:443/packages/",
		"GET,HEAD api.test:443/a/", "GET,POST api.test:443/a/b/", "POST a.secret.test:443/v2/",
		"db.test:5432", "looked-up.test", "odd.test:443",
	}
	if got := p.Suggest(attempts); !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}

// Whatever a guest has asked for, the suggestions are rules, allow it, and name no other host.
func FuzzSuggest(f *testing.F) {
	f.Add("GET", "/a/b /a/c /x/../y /%2e%2e /a%2Fb /*  /a,b /"+strings.Repeat("long/", 200))
	f.Add("PUT", "/1 /2 /3 /4 /5 /6 /7 /8 /9 /é")
	f.Fuzz(func(t *testing.T, method, paths string) {
		var attempts []Attempt
		for path := range strings.SplitSeq(paths, " ") {
			attempts = append(attempts, asked("api.test", method, path))
		}
		rules := new(Policy).Suggest(attempts)
		after := compiled(t, &fleetv1.Policy{Rules: &airlockv1.EgressPolicy{Allow: rules}})
		for _, a := range attempts {
			if !after.judge(a).Allowed || len(rules) > maxPaths {
				t.Fatalf("%q do not allow %v", rules, a.Request)
			}
		}
		for _, r := range after.allow {
			if r.name != "api.test" || r.port != 443 {
				t.Fatalf("%q is for another target", r)
			}
		}
	})
}
