package mask

import (
	"bytes"
	"encoding/base64"
	"io"
	"net/url"
	"slices"
	"strings"
	"testing"
)

const secret = "abab/ab+x-key"

// However the answer is cut up, it keeps its length, loses the secret, and is
// otherwise untouched.
func FuzzStream(f *testing.F) {
	for step := range 8 {
		f.Add("x abab"+secret+secret+"ab", step)
	}
	f.Add("no match, but an abab/ at the end abab/a", 3)
	patterns := Of(secret)
	f.Fuzz(func(t *testing.T, text string, step int) {
		s, whole := Stream{Patterns: patterns}, patterns.Text(text)
		var shown []byte
		for piece := range slices.Chunk([]byte(text), min(max(step, 1), 1000)) {
			shown = append(shown, s.Next(piece)...)
		}
		if shown = append(shown, s.End()...); len(shown) != len(text) || bytes.Contains(shown, []byte(secret)) {
			t.Fatalf("%q became %q", text, shown)
		}
		for i := range shown {
			nearStart := strings.Count(whole[max(0, i-early):i], "*") < early || strings.Count(text, secret[:1]) > 2
			if shown[i] != whole[i] && (shown[i] != text[i] || !nearStart) {
				t.Fatalf("%q became %q, and not %q", text, shown, whole)
			}
		}
	})
}

func TestEncodingsAreHidden(t *testing.T) {
	texts := []string{url.QueryEscape(secret), strings.ReplaceAll(secret, "/", `\/`)}
	for _, before := range []string{"", "a", "ab"} {
		texts = append(texts, base64.StdEncoding.EncodeToString([]byte(before+secret+"z")))
	}
	for _, text := range texts {
		if shown := Of(secret).Text(text); strings.Count(shown, "*") < len(secret) {
			t.Errorf("%q is shown as %q", text, shown)
		}
	}
}

func FuzzWebSocket(f *testing.F) {
	split := slices.Concat(frame(1, []byte("a "+secret[:6])), frame(finalBit|9, []byte(secret)), frame(finalBit, []byte(secret[6:]+"!")))
	want := slices.Concat(frame(1, nil), frame(finalBit|9, []byte("*************")), frame(finalBit, []byte("a *************!")))
	if got, err := io.ReadAll(Of(secret).WebSocket(bytes.NewReader(split))); err != nil || !bytes.Equal(got, want) {
		f.Fatalf("got %q, %v", got, err)
	}
	f.Add(split)
	f.Add(frame(finalBit|2, make([]byte, 70_000)))
	f.Fuzz(func(t *testing.T, wire []byte) {
		shown, _ := io.ReadAll(Of(secret).WebSocket(bytes.NewReader(wire)))
		// What we send is always well-formed.
		if _, err := io.ReadAll(Patterns(nil).WebSocket(bytes.NewReader(shown))); err != nil {
			t.Fatalf("%q became %q: %v", wire, shown, err)
		}
	})
}

func TestWhatIsHeldBackNeedNotDependOnAGuess(t *testing.T) {
	for _, mode := range []Stream{{Patient: true}, {Eager: true}} {
		shown := func(pieces ...string) (text string) {
			s := mode
			s.Patterns = Of(secret, "")
			for _, piece := range pieces {
				text += string(s.Next([]byte(piece)))
			}
			return text
		}
		padding := strings.Repeat(".", 100)
		if right, wrong := shown(padding+secret[:8]), shown(padding+"12345678"); len(right) != len(wrong) {
			t.Errorf("%+v shows %d bytes before a right guess, and %d before a wrong one", mode, len(right), len(wrong))
		}
		if text := shown(secret+secret[:5], secret[5:]+padding); strings.Contains(text, secret[5:]) {
			t.Errorf("%+v shows %q", mode, text)
		}
	}
}
