package sigv4

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/outbound"
)

func unchunk(wire string, framed bool) (string, error) {
	data, err := io.ReadAll(&chunks{r: bufio.NewReader(iotest.HalfReader(strings.NewReader(wire))), framed: framed})
	return string(data), err
}

func FuzzChunksLoseOnlyTheirSignatures(f *testing.F) {
	f.Add("some\r\ndata;0\r\n", 3)
	f.Fuzz(func(t *testing.T, data string, step int) {
		var wire, unsigned string
		for piece := range slices.Chunk([]byte(data), max(1, min(step, 100))) {
			wire += fmt.Sprintf("%x;chunk-signature=%064d\r\n%s\r\n", len(piece), 0, piece)
			unsigned += fmt.Sprintf("%x\r\n%s\r\n", len(piece), piece)
		}
		if _, err := unchunk(wire, false); err == nil {
			t.Fatal("a body without its last chunk looks whole")
		}
		wire += "0;chunk-signature=0\r\nx-amz-checksum-crc32:AAAA\n\r\nx-amz-trailer-signature:0\r\n\r\n"
		unsigned += "0\r\nx-amz-checksum-crc32:AAAA\r\n\r\n"
		for framed, want := range map[bool]string{false: data, true: unsigned} {
			if got, err := unchunk(wire, framed); got != want || err != nil {
				t.Fatalf("got %q, %v; want %q", got, err, want)
			}
		}
		if got, _ := unchunk(data, true); len(got) > 2*len(data)+4 {
			t.Fatalf("%q became %q", data, got)
		}
	})
}

func TestABodyThatMustBeHashedIsBounded(t *testing.T) {
	hash := func(size int64, account budget.Account) error {
		body := io.LimitReader(strings.NewReader(strings.Repeat("x", int(size))), size)
		r, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, "https://a.test", body)
		r.ContentLength = -1
		_, err := payloadHash(r, account)
		return err
	}
	if err := hash(maxHashedBytes, budget.Account{}); err != nil {
		t.Error(err)
	}
	if err := hash(maxHashedBytes+1, budget.Account{}); !outbound.IsRefusal(err) {
		t.Errorf("past the limit: %v", err)
	}
	small := budget.New(budget.Limits{Total: 1 << 30, Sandbox: 1 << 20})
	if err := hash(2<<20, small.Account("tenant", "sandbox")); !outbound.IsRefusal(err) {
		t.Errorf("past the budget: %v", err)
	}
}
