// Package rawtext carries Linux's strings, which are any bytes but NUL, in the
// API's, which must be UTF-8.
//
// A byte that is not part of valid UTF-8 is written as NUL followed by its two
// lower-case hex digits. No path, argument or variable can hold a NUL, so every
// valid string stands for itself and nothing else needs escaping.
package rawtext

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Encode returns the API's form of raw, which must hold no NUL.
func Encode(raw string) string {
	if utf8.ValidString(raw) {
		return raw
	}
	var b strings.Builder
	for len(raw) > 0 {
		r, size := utf8.DecodeRuneInString(raw)
		if r == utf8.RuneError && size == 1 {
			fmt.Fprintf(&b, "\x00%02x", raw[0])
		} else {
			b.WriteString(raw[:size])
		}
		raw = raw[size:]
	}
	return b.String()
}

// EncodeAll encodes each of a list.
func EncodeAll(raw []string) []string {
	var encoded []string
	for _, s := range raw {
		encoded = append(encoded, Encode(s))
	}
	return encoded
}

// ErrNUL means that a string holds a NUL that starts no escape.
var ErrNUL = errors.New("holds a NUL character, which Linux does not allow there")

// Decode undoes Encode.
func Decode(text string) (string, error) {
	var b strings.Builder
	for {
		before, after, found := strings.Cut(text, "\x00")
		b.WriteString(before)
		if !found {
			return b.String(), nil
		}
		n, err := strconv.ParseUint(after[:min(2, len(after))], 16, 8)
		if err != nil || n < utf8.RuneSelf {
			return "", ErrNUL
		}
		b.WriteByte(byte(n))
		text = after[2:]
	}
}
