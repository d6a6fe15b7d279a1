package e2b

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const (
	everyAddress = "0.0.0.0/0"
	// headerVariable starts the variables through which injected headers are attached.
	headerVariable = "AIRLOCK_HEADER_"
	maxRules       = 256
	maxHeaders     = 32
	// minSecretBytes is the shortest value that the broker masks.
	minSecretBytes = 8
)

type network struct {
	AllowOut, DenyOut []string
	Rules             map[string][]struct {
		Transform struct{ Headers map[string]string }
	}
}

func prefixOf(text string) (netip.Prefix, bool) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen()), true
	}
	prefix, err := netip.ParsePrefix(text)
	return prefix.Masked(), err == nil
}

// subtract leaves the parts of p that lie in none of the holes.
func subtract(p netip.Prefix, holes []netip.Prefix) []netip.Prefix {
	if !slices.ContainsFunc(holes, p.Overlaps) {
		return []netip.Prefix{p}
	}
	if slices.ContainsFunc(holes, func(h netip.Prefix) bool { return h.Overlaps(p) && h.Bits() <= p.Bits() }) {
		return nil
	}
	upper := p.Addr().AsSlice()
	upper[p.Bits()/8] |= 0x80 >> (p.Bits() % 8)
	addr, _ := netip.AddrFromSlice(upper)
	return append(subtract(netip.PrefixFrom(p.Addr(), p.Bits()+1), holes), subtract(netip.PrefixFrom(addr, p.Bits()+1), holes)...)
}

// policy turns rules in which all is open and allow wins into ours, in which neither holds.
func (n network) policy(internet *bool) (*airlockv1.EgressPolicy, error) {
	if len(n.AllowOut) > maxRules || len(n.DenyOut) > maxRules {
		return nil, apierr.Invalid.New("allowOut and denyOut take up to %d entries each", maxRules)
	}
	var allowed, denied []netip.Prefix
	closed, rules := isFalse(internet), new(airlockv1.EgressPolicy)
	for _, text := range n.DenyOut {
		prefix, ok := prefixOf(text)
		if !ok {
			return nil, apierr.Invalid.New("denyOut: %q is neither an address nor a CIDR", text)
		}
		denied, closed = append(denied, prefix), closed || prefix.String() == everyAddress
	}
	for _, text := range n.AllowOut {
		prefix, isAddress := prefixOf(text)
		switch {
		case isAddress && prefix.String() == everyAddress:
			return &airlockv1.EgressPolicy{Allow: []string{"*", everyAddress}}, nil
		case isAddress:
			allowed, rules.Allow = append(allowed, prefix), append(rules.Allow, prefix.String())
		case !closed:
			return nil, apierr.Invalid.New("allowOut names the domain %q, so denyOut must hold %s", text, everyAddress)
		default:
			rules.Allow = append(rules.Allow, text)
		}
	}
	if closed {
		return rules, nil
	}
	rules.Allow = []string{"*", everyAddress}
	for _, prefix := range denied {
		for _, part := range subtract(prefix, allowed) {
			if rules.Deny = append(rules.Deny, part.String()); len(rules.Deny) > maxRules {
				return nil, apierr.Invalid.New("denyOut, less allowOut, comes to over %d ranges", maxRules)
			}
		}
	}
	return rules, nil
}

func covers(wide, narrow string) bool {
	suffix, wild := strings.CutPrefix(wide, "*")
	return wide == narrow || wild && strings.HasSuffix(narrow, suffix)
}

// reachable is the part of a domain that the rules allow. A secret for any more would open it.
func reachable(domain string, allow []string) (hosts []string) {
	domain = strings.ToLower(domain)
	for _, rule := range allow {
		if rule = strings.ToLower(rule); covers(rule, domain) {
			return []string{domain}
		} else if _, isAddress := prefixOf(rule); covers(domain, rule) && !isAddress {
			hosts = append(hosts, rule)
		}
	}
	return hosts
}

// secretFor gives a secret that sets one header, less its name and hosts.
func secretFor(header, text string) (*airlockv1.SetSecretRequest, error) {
	rule, source, err := parsePlaceholder(text)
	if err != nil {
		return nil, err
	}
	secret := &airlockv1.SetSecretRequest{Transient: true}
	scheme, credential, _ := strings.Cut(text, " ")
	switch {
	case source != "":
		secret.ValueFrom = source
	case len(credential) >= minSecretBytes && (scheme == "Bearer" || scheme == "Basic"):
		rule, secret.Value = scheme+" {}", credential // So that it is masked alone too.
	case len(text) >= minSecretBytes:
		rule, secret.Value = "{}", text
	default:
		rule = text
	}
	secret.Header = header + ": " + rule
	return secret, nil
}

// applyNetwork gives each injected header to the broker, as a secret that goes with the last sandbox to use it.
func (e *Edge) applyNetwork(r *http.Request, n network, internet *bool) (*airlockv1.EgressPolicy, map[string]string, error) {
	rules, err := n.policy(internet)
	if err != nil {
		return nil, nil, err
	}
	var wanted []*airlockv1.SetSecretRequest
	for _, domain := range slices.Sorted(maps.Keys(n.Rules)) {
		hosts, headers := reachable(domain, rules.Allow), map[string]string{}
		for _, rule := range n.Rules[domain] {
			maps.Copy(headers, rule.Transform.Headers)
		}
		for _, name := range slices.Sorted(maps.Keys(headers)) {
			secret, err := secretFor(name, headers[name])
			if err != nil {
				return nil, nil, err
			}
			secret.Hosts = hosts
			// Under the caller's key, so that a name gives no value away.
			mac := hmac.New(sha256.New, []byte(keyOf(r)))
			fmt.Fprintf(mac, "%q %q %q", hosts, secret.Header, secret.Value)
			fmt.Fprint(mac, secret.ValueFrom)
			// Secrets apply in the order of their names, so the longer domain wins.
			if secret.Name = fmt.Sprintf("e2b.%03d.%.12x", len(strings.TrimPrefix(domain, "*")), mac.Sum(nil)); len(hosts) > 0 {
				wanted = append(wanted, secret)
			}
		}
	}
	if len(wanted) > maxHeaders {
		return nil, nil, apierr.Invalid.New("rules: up to %d headers can be injected", maxHeaders)
	}
	secrets := map[string]string{}
	for i, secret := range wanted {
		_, err := e.api.SetSecret(r.Context(), secret)
		if apierr.NoSecret.Has(err) {
			// Not 404, which the SDKs would take for a missing sandbox.
			return nil, nil, apierr.Invalid.New("rules: %s", apierr.Message(err))
		}
		if err != nil {
			return nil, nil, err
		}
		secrets[fmt.Sprint(headerVariable, i)] = secret.Name
	}
	return rules, secrets, nil
}

func (e *Edge) setNetwork(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		network
		AllowInternetAccess *bool `json:"allow_internet_access"`
	}
	sb, err := e.find(r)
	if err = cmp.Or(readExactBody(w, r, &in), err); err != nil {
		return 0, nil, err
	}
	to := new(airlockv1.Sandbox)
	if to.Egress, to.Secrets, err = e.applyNetwork(r, in.network, in.AllowInternetAccess); err != nil {
		return 0, nil, err
	}
	_, err = e.api.UpdateSandbox(r.Context(), &airlockv1.UpdateSandboxRequest{
		Id:            sb.Id,
		Sandbox:       to,
		UpdateMask:    mask("egress", "secrets"),
		SecretsPrefix: headerVariable,
	})
	return http.StatusNoContent, nil, err
}

func describeNetwork(sb *airlockv1.Sandbox) (_ object, internet bool) {
	allow, deny := sb.Egress.GetAllow(), sb.Egress.GetDeny()
	if internet = slices.Contains(allow, "*"); internet {
		allow = nil
	} else {
		deny = []string{everyAddress}
	}
	return object{"allowOut": append([]string{}, allow...), "denyOut": append([]string{}, deny...), "allowPublicTraffic": len(sb.PublicPorts) > 0}, internet
}
