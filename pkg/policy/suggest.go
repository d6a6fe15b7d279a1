package policy

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// maxPaths is how many rules are suggested for one target. More paths than that are merged into their folders.
const maxPaths = 8

// Attempt is something that a sandbox was refused. A lookup has no port, and only HTTP has a request.
type Attempt struct {
	Target  Target
	Request *Request
}

func (p *Policy) judge(a Attempt) Verdict {
	switch {
	case a.Target.Port == 0:
		return p.Lookup(a.Target.Name)
	case a.Request != nil:
		return p.Request(a.Target, *a.Request)
	default:
		return p.Opaque(a.Target)
	}
}

// Suggest lists the narrowest allow rules for the attempts that p refuses only for lack of one.
func (p *Policy) Suggest(attempts []Attempt) []string {
	byTarget := map[Target][]Attempt{}
	connectedTo := map[string]bool{}
	approving := p.approving()
	for _, a := range attempts {
		if !p.judge(a).Allowed && approving.judge(a).Allowed {
			byTarget[a.Target] = append(byTarget[a.Target], a)
			connectedTo[a.Target.Name] = connectedTo[a.Target.Name] || a.Target.Port != 0
		}
	}
	var rules []string
	for t, refused := range byTarget {
		switch {
		case t.Port != 0:
			rules = slices.Concat(rules, rulesFor(t, refused), p.scopesAtRisk(t))
		case !connectedTo[t.Name]:
			rules = append(rules, t.Name)
		}
	}
	slices.Sort(rules)
	return slices.Compact(rules)
}

// scopesAtRisk lists the secrets' rules that a first rule of the sandbox's own for t would override.
func (p *Policy) scopesAtRisk(t Target) (rules []string) {
	if slices.ContainsFunc(p.allow, func(r Rule) bool { return r.coversHost(t) }) {
		return nil
	}
	for _, r := range p.candidates(t) {
		r.name = t.Name
		rules = append(rules, r.String())
	}
	return rules
}

func rulesFor(t Target, refused []Attempt) []string {
	whole, err := ParseRule(t.String())
	if err != nil {
		return nil
	}
	methodsAt := map[string][]string{}
	for _, a := range refused {
		if a.Request == nil || !methodForm.MatchString(a.Request.Method) {
			return []string{whole.String()}
		}
		path := longestPrefix(t, *a.Request)
		methodsAt[path] = withMethods(methodsAt[path], a.Request.Method)
	}
	for len(methodsAt) > maxPaths {
		methodsAt = mergeDeepest(methodsAt)
	}
	var rules []Rule
	// A folder sorts before what is in it, which its rule may cover already.
	for _, path := range slices.Sorted(maps.Keys(methodsAt)) {
		rule := whole
		rule.path = path
		rule.methods = methodsAt[path]
		if !slices.ContainsFunc(rules, rule.within) {
			rules = append(rules, rule)
		}
	}
	return Spell(rules)
}

// longestPrefix is as much of a request's path as a rule can say.
func longestPrefix(t Target, req Request) string {
	// This leaves room for the methods, once requests are merged.
	const maxBytes = maxRuleBytes - 128
	const maxDepth = 16
	segments := strings.SplitN(req.Path, "/", maxDepth+2)
	for path := strings.Join(segments[:min(len(segments), maxDepth+1)], "/"); path != ""; path = parentOf(path) {
		rule, err := ParseRule(t.String() + path)
		if err == nil && rule.admits(req) && len(rule.String()) <= maxBytes {
			return rule.path
		}
	}
	return ""
}

func parentOf(path string) string { return path[:max(0, strings.LastIndex(path, "/"))] }

// mergeDeepest moves the paths with the most segments up into their folders.
func mergeDeepest(methodsAt map[string][]string) map[string][]string {
	depth := func(path string) int { return strings.Count(path, "/") }
	deepest := slices.MaxFunc(slices.Collect(maps.Keys(methodsAt)), func(a, b string) int {
		return cmp.Compare(depth(a), depth(b))
	})
	merged := map[string][]string{}
	for path, methods := range methodsAt {
		if depth(path) == depth(deepest) {
			path = parentOf(path)
		}
		merged[path] = withMethods(merged[path], methods...)
	}
	return merged
}

func withMethods(methods []string, more ...string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(methods, more))))
}

// within reports whether another rule for the same target allows all that r does.
func (r Rule) within(other Rule) bool {
	lacksMethod := slices.ContainsFunc(r.methods, func(method string) bool { return !other.coversMethod(method) })
	return !lacksMethod && strings.HasPrefix(r.path+"/", other.path+"/")
}
