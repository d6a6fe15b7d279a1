package files

import (
	"testing"

	"github.com/airlock/airlock/pkg/filetree"
)

func FuzzParseMode(f *testing.F) {
	for text, want := range map[string]uint32{"644": 0o644, "0755": 0o755, "0o600": 0o600, "4755": 0o4755, "": 1, "888": 0, "17777": 0, "rwx": 0} {
		if got, _ := parseMode(text, 1); filetree.Bits(got) != want {
			f.Errorf("parseMode(%q) = %v, want %o", text, got, want)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if mode, _ := parseMode(text, 0); !mode.IsRegular() {
			t.Fatalf("%q gave %v", text, mode)
		}
	})
}
