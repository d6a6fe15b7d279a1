package rawtext

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func FuzzRoundTrip(f *testing.F) {
	for _, seed := range []string{"", "plain", "100%", "é\xff\xfe", "\xe2\x82", "\uFFFD", "\x00ff", "\x002f", "a\x00"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, s string) {
		if raw, err := Decode(s); err == nil && (strings.Contains(raw, "\x00") || strings.Count(raw, "/") != strings.Count(s, "/")) {
			t.Fatalf("%q smuggles a NUL or a slash: %q", s, raw)
		}
		if strings.Contains(s, "\x00") {
			return
		}
		encoded := Encode(s)
		if raw, err := Decode(encoded); err != nil || raw != s || !utf8.ValidString(encoded) || utf8.ValidString(s) && encoded != s {
			t.Fatalf("%q became %q and then %q, %v", s, encoded, raw, err)
		}
	})
}

func TestDecodeEnvRefusesWhatLinuxCannotPass(t *testing.T) {
	large := strings.Repeat("v", 120_000)
	for words, env := range map[string]map[string]string{
		"not a variable's name": {"A=B": ""},
		"NUL":                   {"A": "\x00"},
		"Linux allows":          {"A": large + large},
		"are allowed":           {"A": large, "B": large, "C": large, "D": large, "E": large},
	} {
		if _, err := DecodeEnv(env); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want an error with %q", err, words)
		}
	}
}
