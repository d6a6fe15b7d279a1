package e2b

import (
	"fmt"
	"strings"
	"testing"
)

func TestPlaceholders(t *testing.T) {
	for text, want := range map[string]string{
		"plain ${HOME}":                       "||<nil>",
		"Bearer ${e2b.secrets.My-Key}":        "Bearer {}|e2b-secret.my-key|<nil>",
		"{${e2b.secrets.a}}":                  "{{}}|e2b-secret.a|<nil>",
		"${e2b.secrets.a}:${e2b.secrets.b}":   "several placeholders",
		"${e2b.identity.tokens.aws}":          "identity tokens",
		"${e2b.secrets.a":                     "names no secret",
		"${e2b.secrets.../OTHER}":             "names no secret",
		"{} is not filled: ${e2b.secrets.ok}": "does not support {}",
	} {
		rule, source, err := parsePlaceholder(text)
		if got := fmt.Sprint(rule, "|", source, "|", err); !strings.Contains(got, want) {
			t.Errorf("%s: got %s", text, got)
		}
	}
}

// Filling the rule with the placeholder must give the text again, so the value lands there and nowhere else.
func FuzzPlaceholder(f *testing.F) {
	f.Add("Bearer ${e2b.secrets.Key} {")
	f.Add("{${e2b.secrets.a}}")
	f.Fuzz(func(t *testing.T, text string) {
		rule, source, err := parsePlaceholder(text)
		if err != nil || !strings.Contains(text, anyPlaceholder) {
			return
		}
		name, ours := strings.CutPrefix(source, sourcePrefix)
		filled := strings.ReplaceAll(rule, "{}", secretPlaceholder+name+"}")
		if !ours || strings.Count(rule, "{}") != 1 || !strings.EqualFold(filled, text) {
			t.Fatalf("got %q and %q", rule, source)
		}
	})
}
