package volumes

import (
	"path"
	"testing"
)

func FuzzCleanPath(f *testing.F) {
	for text, want := range map[string]string{
		"/data":           "/data",
		"//data/./x/":     "/data/x",
		"/process":        "/process",
		"data":            "",
		"/data/..":        "",
		"/data/../proc/x": "",
		"/a\nb":           "",
	} {
		if got, _ := CleanPath(text); got != want {
			f.Errorf("CleanPath(%q) = %q, want %q", text, got, want)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		clean, err := CleanPath(text)
		if err != nil {
			return
		}
		if again, _ := CleanPath(clean); again != clean || !path.IsAbs(clean) || clean == "/" {
			t.Fatalf("%q gave %q, and that %q", text, clean, again)
		}
	})
}
