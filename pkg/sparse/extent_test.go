package sparse

import (
	"fmt"
	"testing"
)

func TestPagesAndWithout(t *testing.T) {
	for want, got := range map[string][]Extent{
		"[{0 12288} {16384 4096}]": Pages([]Extent{{16385, 1}, {10, 9000}, {4096, 1}}),
		"[{0 2} {4 2} {22 3}]":     Without([]Extent{{0, 10}, {20, 5}, {30, 1}}, []Extent{{2, 2}, {6, 16}, {28, 9}}),
		"[{5 5}]":                  Without([]Extent{{5, 5}}, []Extent{{0, 5}, {10, 5}}),
	} {
		if fmt.Sprint(got) != want {
			t.Errorf("got %v, want %s", got, want)
		}
	}
}
