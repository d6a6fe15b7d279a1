// Package mask hides a secret in what a host sends back. Each byte of it becomes
// a star, so lengths and framing stay right.
package mask

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"html"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// early is how much of what may be the start of a secret is passed on without
// waiting for the rest. Waiting on every such byte would stall streams that
// happen to pause after the secret's first letter.
const early = 3

// Patterns are the byte strings to hide.
type Patterns [][]byte

// Of lists the usual encodings of each form in which a secret was sent. Empty forms are left out.
func Of(forms ...string) (patterns Patterns) {
	var texts []string
	for _, form := range forms {
		if form == "" {
			continue
		}
		quoted, _ := json.Marshal(form)
		inJSON := string(quoted[1 : len(quoted)-1])
		texts = append(texts, form, strings.TrimRight(form, "="), inJSON, strings.ReplaceAll(inJSON, "/", `\/`), url.QueryEscape(form), url.PathEscape(form))
		texts = append(texts, html.EscapeString(form))
		// Inside longer base64 it has one of three alignments, and its edges mix
		// with its neighbours.
		for shift := range 3 {
			for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
				texts = append(texts, encoding.EncodeToString(append(make([]byte, shift), form...))[(shift*8+5)/6:(shift+len(form))*8/6])
			}
		}
	}
	slices.Sort(texts)
	for _, text := range slices.Compact(texts) {
		if len(text) > early {
			patterns = append(patterns, []byte(text))
		}
	}
	return patterns
}

// hide returns text with every match starred, overlapping ones too.
func (p Patterns) hide(text []byte) []byte {
	hidden := text
	for _, pattern := range p {
		for at := 0; ; at++ {
			i := bytes.Index(text[at:], pattern)
			if i < 0 {
				break
			}
			if at += i; &hidden[0] == &text[0] {
				hidden = bytes.Clone(text)
			}
			copy(hidden[at:], bytes.Repeat([]byte("*"), len(pattern)))
		}
	}
	return hidden
}

// open is the length of the longest end of text that could start a match.
func (p Patterns) open(text []byte) (longest int) {
	for _, pattern := range p {
		for n := min(len(pattern)-1, len(text)); n > longest; n-- {
			if text[len(text)-n] == pattern[0] && bytes.HasPrefix(pattern, text[len(text)-n:]) {
				longest = n
			}
		}
	}
	return longest
}

// Text hides the patterns in a string.
func (p Patterns) Text(text string) string { return string(p.hide([]byte(text))) }

// Header hides them in values, and drops a header that has one in its name.
func (p Patterns) Header(h http.Header) {
	for name, values := range h {
		lower := []byte(strings.ToLower(name))
		if slices.ContainsFunc(p, func(pattern []byte) bool { return bytes.Contains(lower, bytes.ToLower(pattern)) }) {
			delete(h, name)
		}
		for i := range values {
			values[i] = p.Text(values[i])
		}
	}
}

// Stream hides patterns that may be split between pieces.
type Stream struct {
	Patterns Patterns
	// Patient holds back a fixed amount until End. That shows nothing of a match,
	// and its timing says nothing of the patterns.
	Patient bool
	// Eager holds back nothing. Of a match that is split, it shows all but the last piece.
	Eager bool
	// tail is the end of the input that could start a match, and held is what has
	// not been passed on of it, as it will be shown.
	tail, held []byte
}

// Next returns what can be shown now that piece has come.
func (s *Stream) Next(piece []byte) []byte {
	text := append(s.tail, piece...)
	shown := s.Patterns.hide(text)[len(s.tail)-len(s.held):]
	for i, b := range s.held {
		if b != shown[i] && b == '*' {
			shown = bytes.Clone(shown)
			shown[i] = b // Part of a match that began before the tail.
		}
	}
	open, hold := s.Patterns.open(text), 0
	if s.Patient {
		for _, pattern := range s.Patterns {
			open = max(open, min(len(pattern)-1, len(text)))
		}
	}
	if open > early && !s.Eager || s.Patient {
		hold = min(open, len(shown))
	}
	s.tail, s.held = bytes.Clone(text[len(text)-open:]), bytes.Clone(shown[len(shown)-hold:])
	return shown[:len(shown)-hold]
}

// End returns what was held back, and starts afresh.
func (s *Stream) End() []byte {
	held := s.held
	s.tail, s.held = nil, nil
	return held
}

// Reader hides the patterns in all that r gives.
func (p Patterns) Reader(r io.Reader) io.Reader { return (&Stream{Patterns: p}).reader(r) }

// PatientReader is Reader, and shows not even the first bytes of a match.
func (p Patterns) PatientReader(r io.Reader) io.Reader {
	return (&Stream{Patterns: p, Patient: true}).reader(r)
}

// EagerReader is Reader, and its timing says nothing of the patterns.
func (p Patterns) EagerReader(r io.Reader) io.Reader {
	if len(p) == 0 {
		return r
	}
	return (&Stream{Patterns: p, Eager: true}).reader(r)
}

// Longest is the length of the longest pattern.
func (p Patterns) Longest() (longest int) {
	for _, pattern := range p {
		longest = max(longest, len(pattern))
	}
	return longest
}

func (s *Stream) reader(r io.Reader) io.Reader {
	return &pieces{next: func(buf []byte) ([]byte, error) {
		n, err := r.Read(buf)
		shown := s.Next(buf[:n])
		// After a break, what is held may be most of the secret.
		if errors.Is(err, io.EOF) {
			shown = append(shown, s.End()...)
		}
		return shown, err
	}}
}

// pieces reads from a function, which may use the caller's buffer as scratch.
type pieces struct {
	next  func(scratch []byte) ([]byte, error)
	ready []byte
	err   error
}

func (r *pieces) Read(p []byte) (int, error) {
	for len(r.ready) == 0 && len(p) > 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.ready, r.err = r.next(p)
	}
	n := copy(p, r.ready)
	r.ready = r.ready[n:]
	return n, nil
}
