package output

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// Decoder turns one stream's bytes into text. A character that is split between
// pieces comes out whole, and each byte that is not UTF-8 becomes U+FFFD.
type Decoder struct{ held []byte }

// Decode returns the text that data completes.
func (d *Decoder) Decode(data []byte) string {
	if len(d.held) > 0 {
		data = slices.Concat(d.held, data)
	}
	whole := len(data)
	for i := len(data) - 1; i >= 0 && i > len(data)-utf8.UTFMax; i-- {
		if utf8.RuneStart(data[i]) {
			if !utf8.FullRune(data[i:]) {
				whole = i
			}
			break
		}
	}
	d.held = slices.Clone(data[whole:])
	return toText(data[:whole])
}

// Flush returns what is left when no more will come.
func (d *Decoder) Flush() string {
	text := toText(d.held)
	d.held = nil
	return text
}

func toText(data []byte) string {
	if utf8.Valid(data) {
		return string(data)
	}
	var text strings.Builder
	for _, r := range string(data) {
		text.WriteRune(r)
	}
	return text.String()
}
