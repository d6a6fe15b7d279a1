package settings

import "testing"

func FuzzParseMiB(f *testing.F) {
	for text, want := range map[string]int32{
		"512M": 512, "512mb": 512, "512 MiB": 512, " 2G\r": 2048, "1.5g": 1536, "1T": 1 << 20,
		"512": 0, "0M": 0, "-1G": 0, "12k": 0, "1,5G": 0, "lots": 0, "": 0, "9999999P": 0,
	} {
		if got, err := ParseMiB(text); got != want || (err != nil) != (want == 0) {
			f.Errorf("ParseMiB(%q) = %d, %v; want %d", text, got, err, want)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if mib, err := ParseMiB(text); err == nil && mib < 1 {
			t.Fatalf("%q gave %d", text, mib)
		}
	})
}
