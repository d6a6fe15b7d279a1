package ports

import (
	"fmt"
	"strings"
	"testing"
)

const id = "abcdefghij0123456789"

func TestRanges(t *testing.T) {
	for _, text := range []string{"", "0", "65536", "+80", "2-1", "1-", "1-2-3", " 80"} {
		if _, _, err := ParseRange(text); err == nil {
			t.Errorf("%q passed", text)
		}
	}
	if got := fmt.Sprint(Without([]string{"22", "80", "1-90"}, 80)); got != "[22 1-79 81-90]" {
		t.Errorf("got %s", got)
	}
}

func TestHosts(t *testing.T) {
	for host, want := range map[string]string{
		"8000-" + id + ".localhost:7700": id + " 8000 localhost", "80-" + strings.ToUpper(id) + ".Example.com.": id + " 80 example.com",
		"localhost": "", "80-" + id: "", "080-" + id + ".test": "", "65536-" + id + ".test": "", "10-0-0-1.example.com": "", "x.80-" + id + ".test": "",
	} {
		if sandbox, port, domain, ok := ParseHost(host); ok != (want != "") || ok && fmt.Sprint(sandbox, " ", port, " ", domain) != want {
			t.Errorf("%s: got %v", host, []any{sandbox, port, domain, ok})
		}
	}
}

func FuzzWithout(f *testing.F) {
	f.Add("1-90", uint16(80), uint16(81))
	f.Fuzz(func(t *testing.T, text string, gone, other uint16) {
		before := []string{text}
		if got := Among(Without(before, int32(gone)), int32(other)); got != (Among(before, int32(other)) && gone != other) {
			t.Fatalf("%d is there: %v", other, got)
		}
	})
}

func FuzzParseHost(f *testing.F) {
	f.Add("8000-" + id + ".localhost:7700")
	f.Fuzz(func(t *testing.T, host string) {
		if sandbox, port, domain, ok := ParseHost(host); ok && !strings.HasPrefix(strings.ToLower(host), fmt.Sprint(port, "-", sandbox, ".", domain)) {
			t.Fatalf("got %v", []any{sandbox, port, domain})
		}
	})
}
