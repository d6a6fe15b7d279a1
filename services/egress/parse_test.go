package egress

import (
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/airlock/airlock/pkg/outbound"
)

func TestNamesOutliveTheProcessAndAreBounded(t *testing.T) {
	file, err := os.Create(t.TempDir() + "/names")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	n, _ := loadNames(file)
	start := time.Now()
	later := start.Add(time.Hour)
	first, _ := n.addressOf("first.test", start)
	second, _ := n.addressOf("second.test", start)
	_, _ = n.addressOf("first.test", later)
	for i := range maxNames - 1 {
		if _, err := n.addressOf(fmt.Sprint(i, ".test"), later); err != nil {
			t.Fatal(err)
		}
	}
	n, err = loadNames(file)
	if err != nil || n.nameOf(first) != "first.test" || n.nameOf(second) != fmt.Sprint(maxNames-2, ".test") || len(n.byName) != maxNames {
		t.Errorf("got %q and %q of %d names, %v", n.nameOf(first), n.nameOf(second), len(n.byName), err)
	}
}

func FuzzSniff(f *testing.F) {
	hear := func(first string) speech {
		client, server := net.Pipe()
		defer server.Close()
		go func() {
			_, _ = io.WriteString(client, first)
			client.Close()
		}()
		return sniff(outbound.Peekable(server), 0)
	}
	for first, want := range map[string]speech{
		"": silence, "GET / HTTP/1.1\r\n": speaksHTTP, "SSH-2.0-x\r\n": speaksOther, "\x16\x00\x00\x00\x07\x00": speaksOther,
		"\x16\x03\x01\x02\x00\x01": speaksTLS, "\x16\x02\x00\x02\x00\x01": speaksTLS, "\x15\x00\x00\x00\x02\x01": speaksTLS, "\x16": speaksTLS,
	} {
		if got := hear(first); got != want {
			f.Errorf("%q: got %d, want %d", first, got, want)
		}
		f.Add(first)
	}
	f.Fuzz(func(t *testing.T, first string) {
		if got := hear(first); strings.HasPrefix(first, "\x16\x03") && got != speaksTLS || (got == silence) != (first == "") {
			t.Fatalf("%q: got %d", first, got)
		}
	})
}

func FuzzNamesFile(f *testing.F) {
	f.Add([]byte("\x01" + strings.Repeat("\xff", 600)))
	f.Fuzz(func(t *testing.T, data []byte) {
		n := &names{bySlot: map[uint16]string{}, byName: map[string]uint16{}}
		if n.parse(data) == nil && len(n.bySlot) > len(data)/slotBytes {
			t.Fatalf("%d names", len(n.bySlot))
		}
	})
}

// A stream passes whole, unless its first line is a request line.
func FuzzNotHTTP(f *testing.F) {
	request := regexp.MustCompile(`^[\r\n]*[^\n]*[ \t]HTTP/\d\.\d[ \t\r]*\n`)
	for _, seed := range []string{"SSH-2.0-x\r\n", "\r\n\nGET / HTTP/1.1 \r\nHost: a\r\n", "PRI * HTTP/2.0\r\n", "set a\r\nGET / HTTP/1.1\n"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, stream string) {
		passed, err := io.ReadAll(&notHTTP{Reader: iotest.OneByteReader(strings.NewReader(stream))})
		if request.Match(passed) || err == nil && string(passed) != stream || err != nil && !strings.Contains(stream, "/") {
			t.Fatalf("%q passed as %q, %v", stream, passed, err)
		}
	})
}
