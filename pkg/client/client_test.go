package client

import (
	"net"
	"testing"
)

func FuzzParseURL(f *testing.F) {
	for text, want := range map[string]string{
		"http://127.0.0.1:7700": "127.0.0.1:7700", "localhost:7700": "localhost:7700", " https://example.com/\r": "example.com:443",
		"HTTP://[::1]": "[::1]:80", "ftp://example.com": "", "https://example.com/v1": "", "": "",
	} {
		if got, _, _ := parseURL(text); got != want {
			f.Errorf("parseURL(%q) = %q, want %q", text, got, want)
		}
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if address, _, err := parseURL(text); err == nil {
			if _, port, err := net.SplitHostPort(address); err == nil && port == "" {
				t.Fatalf("%q gave %q", text, address)
			}
		}
	})
}
