package policy

import (
	"net/netip"
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
)

func FuzzParseRule(f *testing.F) {
	for text, want := range map[string]string{
		" API.Example.COM. \r": "api.example.com", "*.Bücher.test": "*.xn--bcher-kva.test", "*:22": "*:22", "db.test:5432": "db.test:5432",
		"https://a.test/": "a.test:443", "postgres://db.test:5432": "db.test:5432", "post , get a.test/v1/*": "GET,POST a.test/v1/",
		"10.1.2.3/8": "10.0.0.0/8", "10.0.0.0/8:22": "10.0.0.0/8:22", "10.0.0.1/x": "10.0.0.1/x/", "2001:db8::1": "[2001:db8::1]",
		"Passthrough a.test": "passthrough a.test", "_x.a--b.test": "_x.a--b.test",
		"": "empty", "a.test b.test": "one host", "a.test,b.test": "one host", "a*.test": "star", "a.test:0": "not a port", "a.test:": "port",
		"10.0.0.0/33": "CIDR", "1.2.3": "neither", "0x7f.1": "neither", "a..test": "neither", "\xbc0": "neither", "https://u:p@a.test": "secret",
		"a.test/x?y": "query", "a.test/../x": "plain prefix", "ftp://a.test": "port of ftp", "passthrough a.test/x": "no path",
	} {
		r, err := ParseRule(text)
		if err == nil && r.String() != want || err != nil && !strings.Contains(err.Error(), want) {
			f.Errorf("ParseRule(%q) = %q, %v; want %q", text, r, err, want)
		}
		f.Add(text)
	}
	// Rules are stored as they are spelt, so that must read back the same.
	f.Fuzz(func(t *testing.T, text string) {
		if r, err := ParseRule(text); err == nil {
			if again, err := ParseRule(r.String()); err != nil || again.String() != r.String() {
				t.Fatalf("%q became %q, and then %q, %v", text, r, again, err)
			}
		}
	})
}

func TestDecisions(t *testing.T) {
	p, err := Compile(&fleetv1.Policy{
		Rules: &airlockv1.EgressPolicy{
			Allow: []string{"a.test", "*.w.test", "db.test:5432", "GET n.test:8080/v1", "10.0.0.0/8", "*:22"},
			Deny:  []string{"bad.w.test", "POST a.test/admin", "10.9.0.0/16"},
		},
	})
	if err != nil {
		t.Fatal(err)
	}
	named := func(name string, port uint16) Target { return Target{Name: name, Port: port} }
	bare := func(addr string, port uint16) Target { return Target{Addr: netip.MustParseAddr(addr), Port: port} }
	for i, c := range []struct {
		v    Verdict
		want bool
	}{
		{p.Connect(named("a.test", 443)), true}, {p.Connect(named("a.test", 8443)), false}, {p.Connect(named("x.a.test", 443)), false},
		{p.Connect(named("x.y.w.test", 80)), true}, {p.Connect(named("w.test", 80)), false}, {p.Connect(named("xw.test", 80)), false},
		{p.Lookup("bad.w.test"), false}, {p.Connect(named("bad.w.test", 22)), false}, {p.Connect(named("any.test", 22)), true},
		{p.Opaque(named("db.test", 5432)), true}, {p.Connect(named("db.test", 443)), false},
		{p.Opaque(named("n.test", 8080)), false}, {p.Opaque(named("a.test", 443)), false},
		{p.Connect(bare("10.1.1.1", 9)), true}, {p.Connect(bare("10.9.1.1", 9)), false}, {p.Connect(bare("192.0.2.1", 22)), false},
		{p.Address(netip.MustParseAddr("10.9.0.1"), 443), false}, {new(Policy).Lookup("a.test"), false},
	} {
		if c.v.Allowed != c.want {
			t.Errorf("case %d: %+v", i, c.v)
		}
	}
	for path, want := range map[string]bool{"/v1": true, "/v1/a%2Fb": true, "/%761/x": true, "/v10": false, "/v1%2Fx": false, "/V1": false,
		"/v1/../x": false, "/v1/%2e%2e/x": false, "/v1/%252e%252e/x": false, "/v1/..;/x": false, `/v1/..\x`: false} {
		if v := p.Request(named("n.test", 8080), Request{"GET", path}); v.Allowed != want {
			t.Errorf("%s under an allow rule: %+v", path, v)
		}
	}
	for path, want := range map[string]bool{"/administer": true, "/admin": false, "//admin/x": false, "/ADMIN;x": false, "/%61dmin": false, "/x/../admin": false} {
		if v := p.Request(named("a.test", 443), Request{"post", path}); v.Allowed != want {
			t.Errorf("%s under a deny rule: %+v", path, v)
		}
	}
}

// Against one plain reading of a path: allow never says more, and deny never less.
func FuzzPaths(f *testing.F) {
	f.Add("/v1/%2e./x")
	f.Add("/x/..%2fv1")
	f.Fuzz(func(t *testing.T, raw string) {
		decoded, err := url.PathUnescape(raw)
		under := strings.HasPrefix(path.Clean(decoded)+"/", "/v1/")
		if err == nil && (surelyUnder(raw, "/v1") && !under || under && !maybeUnder(raw, "/v1")) {
			t.Fatalf("%q", raw)
		}
	})
}
