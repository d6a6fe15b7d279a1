package machine

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func FuzzConsole(f *testing.F) {
	f.Add("[1.0] Kernel panic - not syncing: Attempted to kill init!\r\n", 7)
	f.Add("reboot: System halted\x00\xff"+strings.Repeat("é", ConsoleBytes), 3)
	f.Fuzz(func(t *testing.T, text string, step int) {
		var c console
		halted := false
		for rest := text; rest != ""; {
			n := min(max(1, step, len(text)/64), len(rest))
			halted, rest = c.add([]byte(rest[:n])) || halted, rest[n:]
		}
		if halted != haltWords.MatchString(text) {
			t.Errorf("halted is %v", halted)
		}
		shown := c.text()
		if reason := explainEnd(shown, false, nil); len(shown) > ConsoleBytes || len(reason) > 300 || !utf8.ValidString(shown+reason) || strings.Contains(shown, "\x00") {
			t.Errorf("the console is %.200q and the reason %q", shown, reason)
		}
	})
}
