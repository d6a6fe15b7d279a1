// Package policy decides what a sandbox may reach. It does no I/O.
package policy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/api/fleetv1"
)

// Target is where a guest wants to go: a name that it looked up, or else a bare address.
type Target struct {
	Name string
	Addr netip.Addr
	Port uint16
}

// Host is the name or the address.
func (t Target) Host() string {
	if t.Name == "" {
		return t.Addr.String()
	}
	return t.Name
}

func (t Target) String() string { return net.JoinHostPort(t.Host(), fmt.Sprint(t.Port)) }

// Web reports whether the port is one on which only HTTP is spoken.
func (t Target) Web() bool { return t.Port == 80 || t.Port == 443 }

// Request is what rules see of an HTTP request.
type Request struct {
	Method string
	// Path is as it was sent, without the query.
	Path string
}

// Verdict is a decision, and the reason for it.
type Verdict struct {
	Allowed bool
	Reason  string
	// Remedy is an allow rule that would change a refusal, if there is one.
	Remedy string
}

// Secret is an attached secret.
type Secret struct {
	*fleetv1.Policy_Secret
	scope []Rule
}

// Covers reports whether the secret may be sent with a request.
func (s Secret) Covers(t Target, req Request) bool {
	return slices.ContainsFunc(s.scope, func(r Rule) bool { return r.allows(t) && r.admits(req) })
}

// NamesExactly reports whether the secret's owner has named a host, and not only a wildcard over it.
func (s Secret) NamesExactly(t Target) bool {
	return slices.ContainsFunc(s.scope, func(r Rule) bool { return r.name == t.Name })
}

// Policy is one sandbox's rules. The zero value allows nothing.
type Policy struct {
	allow, deny []Rule
	Secrets     []Secret
	// ceiling is the operator's cap, if there is one. It must agree to everything.
	ceiling *Policy
	// ask is set if what no rule covers waits for approval, and approved if that is taken as given.
	ask, approved bool
}

// Compile parses a policy.
func Compile(p *fleetv1.Policy) (*Policy, error) {
	allow, err1 := parseAll(p.GetRules().GetAllow(), func(*Rule) error { return nil })
	deny, err2 := parseAll(p.GetRules().GetDeny(), func(r *Rule) error {
		if r.passthrough {
			return errors.New("passthrough belongs in an allow rule")
		}
		return nil
	})
	compiled, err := &Policy{allow: allow, deny: deny, ask: p.GetAsk()}, errors.Join(err1, err2)
	if p.GetCap() != nil && err == nil {
		compiled.ceiling, err = Compile(&fleetv1.Policy{Rules: p.Cap})
	}
	for _, s := range p.GetSecrets() {
		scope, scopeErr := ParseScope(s.Hosts)
		compiled.Secrets, err = append(compiled.Secrets, Secret{s, scope}), errors.Join(err, scopeErr)
	}
	return compiled, err
}

// ParseScope reads the rules that say where a secret may be sent.
func ParseScope(hosts []string) ([]Rule, error) {
	return parseAll(hosts, func(r *Rule) error {
		switch {
		case r.name == "" || r.name == "*" || strings.HasPrefix(r.name, "*") && strings.Count(r.name, ".") < 2:
			return errors.New("a secret needs a host's name, such as api.example.com or *.example.com")
		case r.port == 80 || r.passthrough:
			return errors.New("a secret is only sent over TLS that Airlock has verified")
		case r.port == 0:
			r.port = 443
		}
		return nil
	})
}

func parseAll(texts []string, check func(*Rule) error) (rules []Rule, err error) {
	for _, text := range texts {
		r, err := ParseRule(text)
		if err != nil {
			return nil, err
		}
		if err := check(&r); err != nil {
			return nil, fmt.Errorf("the rule %q: %w", text, err)
		}
		rules = append(rules, r)
	}
	return rules, nil
}

// Spell returns the one spelling of each rule.
func Spell(rules []Rule) []string {
	texts := make([]string, len(rules))
	for i, r := range rules {
		texts[i] = r.String()
	}
	return texts
}

// CapAlone is a policy with only p's cap, for checking addresses on behalf of its whole tenant.
func (p *Policy) CapAlone() *Policy { return &Policy{ceiling: p.ceiling} }

// Rules returns the one spelling of the policy's rules.
func (p *Policy) Rules() (allow, deny []string) { return Spell(p.allow), Spell(p.deny) }

func (r Rule) admits(req Request) bool {
	return r.coversMethod(req.Method) && surelyUnder(req.Path, r.path)
}

// candidates are the rules that can allow a host: the sandbox's own if it has any
// for it, and only otherwise its secrets' scopes. So a secret widens no rule.
func (p *Policy) candidates(t Target) (rules []Rule) {
	add := func(from []Rule) {
		for _, r := range from {
			if r.coversHost(t) {
				rules = append(rules, r)
			}
		}
	}
	if add(p.allow); rules == nil {
		for _, s := range p.Secrets {
			add(s.scope)
		}
	}
	return rules
}

func (p *Policy) decide(t Target, denies, allows func(Rule) bool, what, remedy string) Verdict {
	if p.ceiling != nil {
		if v := p.ceiling.decide(t, denies, allows, what, ""); !v.Allowed {
			return Verdict{Reason: "the operator's cap on this tenant does not allow " + what}
		}
	}
	if i := slices.IndexFunc(p.deny, denies); i >= 0 {
		return Verdict{Reason: fmt.Sprintf("denied by the rule %q", p.deny[i])}
	}
	rules := p.candidates(t)
	if i := slices.IndexFunc(rules, allows); i >= 0 {
		return Verdict{Allowed: true, Reason: fmt.Sprintf("allowed by the rule %q", rules[i])}
	}
	if p.approved {
		return Verdict{Allowed: true, Reason: "approved"}
	}
	reason := "no rule allows " + what
	if rules != nil {
		reason += fmt.Sprintf("; the rule for that host is %q", rules[0])
	}
	return Verdict{Reason: reason, Remedy: remedy}
}

func remedyFor(t Target) string {
	if t.Web() {
		return t.Host()
	}
	return t.String()
}

// Lookup decides whether a name resolves: if anything at all could be sent to it.
func (p *Policy) Lookup(name string) Verdict {
	t := Target{Name: name}
	return p.decide(t,
		func(r Rule) bool { return r.coversHost(t) && r.port == 0 && !r.narrowed() },
		func(Rule) bool { return true }, name, name)
}

// Connect decides whether anything could be sent to a port.
func (p *Policy) Connect(t Target) Verdict {
	return p.decide(t,
		func(r Rule) bool { return r.denies(t) && !r.narrowed() },
		func(r Rule) bool { return r.allows(t) }, t.String(), remedyFor(t))
}

// Opaque decides on a stream in which requests cannot be seen. It must be beyond
// the reach of every rule about requests.
func (p *Policy) Opaque(t Target) Verdict {
	return p.decide(t,
		func(r Rule) bool { return r.denies(t) },
		func(r Rule) bool { return r.allows(t) && !r.narrowed() }, "anything but HTTP to "+t.String(), t.String())
}

// Passthrough reports whether TLS to the target is left unopened.
func (p *Policy) Passthrough(t Target) bool {
	return slices.ContainsFunc(p.allow, func(r Rule) bool { return r.passthrough && r.allows(t) }) &&
		(p.ceiling == nil || p.ceiling.Passthrough(t))
}

// Request decides on an HTTP request.
func (p *Policy) Request(t Target, req Request) Verdict {
	return p.decide(t,
		func(r Rule) bool { return r.denies(t) && r.coversMethod(req.Method) && maybeUnder(req.Path, r.path) },
		func(r Rule) bool { return r.allows(t) && r.admits(req) },
		fmt.Sprintf("%.20s %s%.100s", req.Method, t, req.Path), remedyFor(t))
}

func (p *Policy) denials() []Rule {
	if p.ceiling == nil {
		return p.deny
	}
	return slices.Concat(p.deny, p.ceiling.deny)
}

// DeniesAddresses reports whether p has any rule against addresses.
func (p *Policy) DeniesAddresses() bool {
	return slices.ContainsFunc(p.denials(), func(r Rule) bool { return r.name == "" })
}

// DeniesMoreAddresses reports whether p has a rule against addresses that before lacks.
func (p *Policy) DeniesMoreAddresses(before *Policy) bool {
	had := Spell(before.denials())
	return slices.ContainsFunc(p.denials(), func(r Rule) bool { return r.name == "" && !slices.Contains(had, r.String()) })
}

// Address decides on an address that an allowed name has resolved to. Only a deny
// rule can object.
func (p *Policy) Address(addr netip.Addr, port uint16) Verdict {
	for _, r := range p.denials() {
		if r.denies(Target{Addr: addr, Port: port}) && !r.narrowed() {
			return Verdict{Reason: fmt.Sprintf("its address is denied by the rule %q", r)}
		}
	}
	return Verdict{Allowed: true}
}
