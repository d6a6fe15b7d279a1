package e2b

import (
	"maps"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestMetadataFitsInLabels(t *testing.T) {
	metadata := map[string]string{
		"plain": "1", "with space": "2", "": "", onTimeoutLabel: "theirs", "nul": "a\x00b",
		"full": strings.Repeat("x", 1024), "over": strings.Repeat("x", 1025), "wide": strings.Repeat("€\"", 3000),
		strings.Repeat("k", 129): "long key", strings.Repeat("é", 31): "long in hex",
	}
	labels := map[string]string{onTimeoutLabel: "kill"}
	if err := addMetadata(labels, metadata); err != nil {
		t.Fatal(err)
	}
	for name, value := range labels {
		if !labelForm.MatchString(name) || len(name) > 128 || len(value) > 1024 ||
			!utf8.ValidString(value) || strings.Contains(value, "\x00") {
			t.Errorf("%q=%q is no label", name, value)
		}
	}
	if labels["full"] != metadata["full"] || labels[onTimeoutLabel] != "kill" {
		t.Error("a label that fits, or the edge's own, has changed")
	}
	if got := metadataOf(labels); !maps.Equal(got, metadata) {
		t.Errorf("got back %.40q", got)
	}
}
