package environment

import (
	"os/exec"
	"strings"
	"testing"
)

// A real shell reads both files. It must get the value as it is, or from pamFile nothing.
func FuzzValuesStayText(f *testing.F) {
	for _, value := range []string{"", "plain words", "it's", `"; echo run; "`, "$(echo run)", "`echo run`", "a\nb=c", `\`, "\xff"} {
		f.Add(value)
	}
	f.Fuzz(func(t *testing.T, value string) {
		if strings.Contains(value, "\x00") {
			t.Skip("no variable holds a NUL")
		}
		read := func(text string) string {
			cmd := exec.Command("/bin/sh", "-c", text+`printf %s "${OWN-unset}"`)
			cmd.Env = []string{}
			output, err := cmd.CombinedOutput()
			if err != nil {
				t.Fatalf("%q: %v: %s", text, err, output)
			}
			return string(output)
		}
		env := map[string]string{"OWN": value, "a;echo run": value}
		if got := read(profile(env)); got != value {
			t.Errorf("the profile gives %q for %q", got, value)
		}
		if got := read(withBlock("", env)); got != value && (plain(value) || got != "unset") {
			t.Errorf("%s gives %q for %q", pamFile, got, value)
		}
	})
}

func TestOthersLinesAreKept(t *testing.T) {
	first := withBlock("IMAGE=1", map[string]string{"OLD": "1", "HOME": "/root"})
	got := withBlock(first+"LATER=1\n", map[string]string{"NEW": "2"})
	if want := "IMAGE=1\n" + blockStart + "NEW=\"2\"\n" + blockEnd + "LATER=1\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

// The file does not grow, whatever the guest has made of it.
func FuzzWithBlock(f *testing.F) {
	for _, present := range []string{"", "A=1", blockStart, blockEnd + blockStart, blockStart + "A=1\n" + blockEnd + blockStart} {
		f.Add(present)
	}
	f.Add("A=1 " + blockStart)
	f.Fuzz(func(t *testing.T, present string) {
		env := map[string]string{"OWN": "own"}
		once := withBlock(present, env)
		if twice := withBlock(once, env); twice != once || !strings.Contains(once, blockStart+"OWN=\"own\"\n"+blockEnd) {
			t.Errorf("%q becomes %q, and then %q", present, once, twice)
		}
	})
}
