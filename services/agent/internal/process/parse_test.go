package process

import (
	"testing"

	"golang.org/x/sys/unix"
)

func FuzzParseSignal(f *testing.F) {
	for text, want := range map[string]unix.Signal{"TERM": 15, "sigint": 2, "9": 9, "64": 64, "0": 0, "-1": 0, "65": 0, "SIG": 0} {
		if got, _ := parseSignal(text); got != want {
			f.Errorf("parseSignal(%q) = %d, want %d", text, got, want)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if sig, err := parseSignal(text); err == nil && (sig < 1 || sig > 64) {
			t.Fatalf("%q gave %d", text, sig)
		}
	})
}
