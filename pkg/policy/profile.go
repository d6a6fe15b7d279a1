package policy

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
)

// ProfilePrefix starts the rule that stands for a profile.
const ProfilePrefix = "@"

var profileForm = regexp.MustCompile(`^[a-z0-9][a-z0-9_.-]{0,62}$`)

// ProfileName returns the one spelling of a profile's name, which may have its prefix.
func ProfileName(text string) (string, error) {
	name := strings.ToLower(strings.TrimPrefix(strings.TrimSpace(text), ProfilePrefix))
	if !profileForm.MatchString(name) {
		return "", fmt.Errorf(`%.100q is not a profile's name: want up to 63 letters, digits and "_.-"`, text)
	}
	return name, nil
}

// Normalize checks rules that may name profiles, and returns the one spelling of each.
func Normalize(rules *airlockv1.EgressPolicy) (*airlockv1.EgressPolicy, error) {
	allow, err := normalizeEach(rules.GetAllow())
	if err != nil {
		return nil, err
	}
	deny, err := normalizeEach(rules.GetDeny())
	if err != nil {
		return nil, err
	}
	// Compiling finds the rules that are in the wrong list.
	plain := &airlockv1.EgressPolicy{Deny: WithoutProfiles(deny)}
	if _, err := Compile(&fleetv1.Policy{Rules: plain}); err != nil {
		return nil, err
	}
	return &airlockv1.EgressPolicy{Allow: allow, Deny: deny}, nil
}

func normalizeEach(texts []string) ([]string, error) {
	spelled := make([]string, len(texts))
	for i, text := range texts {
		if isProfile(strings.TrimSpace(text)) {
			name, err := ProfileName(text)
			if err != nil {
				return nil, err
			}
			spelled[i] = ProfilePrefix + name
			continue
		}
		rule, err := ParseRule(text)
		if err != nil {
			return nil, err
		}
		spelled[i] = rule.String()
	}
	return spelled, nil
}

func isProfile(rule string) bool { return strings.HasPrefix(rule, ProfilePrefix) }

// WithoutProfiles copies normalized rules, less those that name a profile.
func WithoutProfiles(rules []string) []string {
	return slices.DeleteFunc(slices.Clone(rules), isProfile)
}

// ProfilesIn lists the profiles that normalized rules name, each once.
func ProfilesIn(rules *airlockv1.EgressPolicy) (names []string) {
	for _, rule := range slices.Concat(rules.GetAllow(), rules.GetDeny()) {
		if name, ok := strings.CutPrefix(rule, ProfilePrefix); ok && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// MissingProfileError names a profile that does not exist.
type MissingProfileError struct{ Name string }

func (e *MissingProfileError) Error() string { return fmt.Sprintf("there is no profile %q", e.Name) }

// Expand puts each profile's rules in its place. Among the allow rules it brings both of
// its lists. Among the deny rules it denies all that it names.
func Expand(rules *airlockv1.EgressPolicy, profiles map[string]*airlockv1.EgressPolicy) (*airlockv1.EgressPolicy, error) {
	expanded := &airlockv1.EgressPolicy{
		Allow: WithoutProfiles(rules.GetAllow()),
		Deny:  WithoutProfiles(rules.GetDeny()),
	}
	for _, name := range ProfilesIn(rules) {
		profile, ok := profiles[name]
		if !ok {
			return nil, &MissingProfileError{name}
		}
		expanded.Deny = append(expanded.Deny, profile.Deny...)
		if !slices.Contains(rules.Deny, ProfilePrefix+name) {
			expanded.Allow = append(expanded.Allow, profile.Allow...)
			continue
		}
		for _, rule := range profile.Allow {
			expanded.Deny = append(expanded.Deny, strings.TrimPrefix(rule, passthrough+" "))
		}
	}
	return expanded, nil
}
