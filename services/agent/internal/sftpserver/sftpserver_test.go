package sftpserver

import (
	"bufio"
	"bytes"
	"io"
	"strings"
	"testing"
)

func FuzzGreet(f *testing.F) {
	hello := string(texts("\x01\x00\x00\x00\x03"))
	askLimits := string(texts("\xc8\x00\x00\x00\x07" + string(texts(limitsExtension))))
	other := string(texts("\x10\x00\x00\x00\x08" + string(texts("."))))
	greeted := func(input string) (answer, left string) {
		in, out := bufio.NewReader(strings.NewReader(input)), new(bytes.Buffer)
		_ = greet(in, out)
		rest, _ := io.ReadAll(in)
		return out.String(), string(rest)
	}
	for input, withLimits := range map[string]bool{hello + other: false, hello + askLimits + other: true} {
		answer, left := greeted(input)
		answered := strings.Contains(answer, "\xc9\x00\x00\x00\x07\x00\x00\x00\x00\x00\x04\x00\x00")
		if left != other || !strings.Contains(answer, limitsExtension) || answered != withLimits {
			f.Errorf("%q was answered with %q, and left %q", input, answer, left)
		}
		f.Add(input)
	}
	f.Fuzz(func(t *testing.T, input string) {
		if answer, left := greeted(input); (answer == "") != (left == input) {
			t.Fatalf("%q was answered with %q, and left %q", input, answer, left)
		}
	})
}
