package main

import (
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"
)

func FuzzParseDuration(f *testing.F) {
	const refused = -1
	for text, want := range map[string]time.Duration{
		"90s": 90 * time.Second, "1h30m": 90 * time.Minute, "30": 30 * time.Second, "1.5d": 36 * time.Hour, "never": 0,
		"0": refused, "-5s": refused, "soon": refused, "999999d": refused, "-999999d": refused, "1e3": refused, "": refused,
	} {
		if got, err := parseDuration(text); (err != nil) != (want == refused) || err == nil && got != want {
			f.Errorf("parseDuration(%q) = %v, %v; want %v", text, got, err, want)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if d, err := parseDuration(text); err == nil && (strings.HasPrefix(text, "-") || (d <= 0) != (text == "never")) {
			t.Fatalf("%q gave %v", text, d)
		}
	})
}

func FuzzSplitPlace(f *testing.F) {
	for place, want := range map[string]string{"id:/a:b": "id /a:b", "id:": "id .", "./a:b": " ./a:b", "/a:b": " /a:b", "id:a\nb": "id a\nb", "id:\xff": "id \xff"} {
		if sandbox, path := splitPlace(place); sandbox+" "+path != want {
			f.Errorf("splitPlace(%q) = %q, %q", place, sandbox, path)
		}
		f.Add(place)
	}
	f.Fuzz(func(t *testing.T, place string) {
		if sandbox, path := splitPlace(place); path != place && sandbox+":"+path != place && sandbox+":" != place {
			t.Fatalf("%q gave %q and %q", place, sandbox, path)
		}
	})
}

func FuzzPrintable(f *testing.F) {
	f.Add("\x1b[2J\u009b\r\n\u202e\xff é")
	f.Fuzz(func(t *testing.T, text string) {
		if shown := printable(text, false); strings.ContainsFunc(shown, unicode.IsControl) {
			t.Fatalf("%q gave %q", text, shown)
		}
	})
}

func FuzzParseMount(f *testing.F) {
	for text, want := range map[string]string{
		"data:/d":      "data:/d",
		"data:/d:RO":   "data:/d:ro",
		"data:/d:rw":   "data:/d",
		"data":         "",
		":/d":          "",
		"./data:/d":    "",
		"data:/d:z":    "",
		"data:/d:ro:z": "",
	} {
		if mount, err := parseMount(text); (err != nil) != (want == "") || err == nil && showMount(mount) != want {
			f.Errorf("parseMount(%q) = %v, %v; want %q", text, mount, err, want)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		mount, err := parseMount(text)
		if err == nil && (mount.Volume == "" || mount.Path == "" || !utf8.ValidString(showMount(mount))) {
			t.Fatalf("%q gave %v", text, mount)
		}
	})
}
