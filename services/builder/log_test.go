package builder

import (
	"bytes"
	"errors"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestALogIsBoundedAndAFailureStillShowsItsEnd(t *testing.T) {
	l := newLog(nil, nil, 0)
	l.step(7, "RUN yes")
	for range 40 {
		_, _ = l.Write(bytes.Repeat([]byte("€\xff"), 1<<18))
	}
	_, _ = l.Write([]byte("the end"))
	size := 0
	for _, e := range l.pending {
		if size += len(e.Text); !utf8.ValidString(e.Text) || len(e.Text) > maxEntryBytes {
			t.Fatalf("an entry of %d bytes, or not text", len(e.Text))
		}
	}
	if last := l.pending[len(l.pending)-1].Text; size > maxOutputBytes+2*maxEntryBytes || !strings.Contains(last, "left out") {
		t.Errorf("%d bytes, ending in %.50q", size, last)
	}
	if f := l.failure(errors.New("it failed")); f.Line != 7 || f.Step != "RUN yes" || !strings.HasSuffix(f.Output, "the end") || !utf8.ValidString(f.Output) {
		t.Errorf("got %.200v", f)
	}
}
