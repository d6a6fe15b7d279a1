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

// An adopted VMM's status is unknown, so one that was killed seems to have ended in good order.
func TestOnlyTheGuestsWordsMakeAReboot(t *testing.T) {
	for console, want := range map[string]string{
		"":                                     "the VMM ended",
		"[ 9.1] reboot: Restarting system\n":   rebooted,
		"[ 9.1] sysrq: Resetting\n":            rebooted,
		"[ 9.1] reboot: Power down\n":          "the guest powered off",
		"[ 9.1] Kernel panic - not syncing: x": "the guest's kernel panicked: x",
	} {
		if got := explainEnd(console, false, nil); got != want {
			t.Errorf("%q: got %q, want %q", console, got, want)
		}
	}
}
