package names

import (
	"strings"
	"testing"
)

func TestValid(t *testing.T) {
	for text, want := range map[string]bool{
		"dev": true, "7": true, "a_b.c-d": true, strings.Repeat("a", 63): true, strings.Repeat("a", 19) + "-": true,
		"": false, "Dev": false, "-a": false, "a/b": false, "a:b": false, "a\n": false, "é": false,
		strings.Repeat("a", 64): false, strings.Repeat("a", 20): false,
	} {
		if Valid(text) != want {
			t.Errorf("Valid(%q) is %v", text, !want)
		}
	}
}
