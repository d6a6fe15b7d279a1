package sparse

import (
	"fmt"
	"testing"
)

func TestPages(t *testing.T) {
	const want = "[{0 12288} {16384 4096}]"
	if got := Pages([]Extent{{16385, 1}, {10, 9000}, {4096, 1}}); fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}
