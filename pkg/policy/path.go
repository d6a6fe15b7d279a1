package policy

import (
	"net/url"
	"slices"
	"strings"
)

// readings lists what a server might take a request's path for: as it was sent,
// and decoded as often as it can be.
func readings(raw string) []string {
	all := []string{raw}
	for {
		decoded, err := url.PathUnescape(all[len(all)-1])
		if err != nil || decoded == all[len(all)-1] {
			return all
		}
		if all = append(all, decoded); len(all) > 4 {
			return append(all, "/..") // No honest path is encoded so often.
		}
	}
}

// segments splits a path as the most lenient of servers would.
func segments(path string) []string {
	parts := strings.FieldsFunc(path, func(r rune) bool { return r == '/' || r == '\\' })
	for i, part := range parts {
		parts[i], _, _ = strings.Cut(part, ";")
	}
	return slices.DeleteFunc(parts, func(part string) bool { return part == "" })
}

// ambiguous reports whether servers differ on where a path leads.
func ambiguous(path string) bool {
	return strings.ContainsFunc(path, func(r rune) bool { return r < ' ' }) ||
		slices.ContainsFunc(segments(path), func(part string) bool { return strings.Trim(part, ". ") == "" })
}

// surelyUnder reports whether every server would find a raw path below prefix.
func surelyUnder(raw, prefix string) bool {
	if prefix == "" {
		return true
	}
	// Segment by segment, so that an encoded slash does not count as one.
	want, have := strings.Split(prefix, "/"), strings.Split(raw, "/")
	if len(have) < len(want) || slices.ContainsFunc(readings(raw), ambiguous) {
		return false
	}
	return slices.EqualFunc(have[:len(want)], want, func(have, want string) bool {
		decoded, err := url.PathUnescape(have)
		return err == nil && decoded == want
	})
}

// maybeUnder reports whether any server might find a raw path below prefix.
func maybeUnder(raw, prefix string) bool {
	want := segments(prefix)
	return prefix == "" || slices.ContainsFunc(readings(raw), func(path string) bool {
		have := segments(path)
		return ambiguous(path) || len(have) >= len(want) && slices.EqualFunc(have[:len(want)], want, strings.EqualFold)
	})
}
