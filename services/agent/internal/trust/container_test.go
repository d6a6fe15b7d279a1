package trust

import (
	"bytes"
	"slices"
	"testing"
)

func FuzzTakeBack(f *testing.F) {
	f.Add([]byte("its own\n"), []byte{})
	f.Add([]byte("no line end"), []byte("added since\n"))
	roots := [][]byte{[]byte("first"), []byte("second")}
	lent := slices.Concat([]byte("\n"), encode(roots[0]), encode(roots[1]))
	f.Fuzz(func(t *testing.T, own, added []byte) {
		if bytes.Contains(slices.Concat(own, added), []byte("-----")) {
			t.Skip("it may hold a root itself")
		}
		got := takeBack(slices.Concat(own, lent, added), roots)
		if !bytes.Equal(got, slices.Concat(own, []byte("\n"), added)) && !bytes.Equal(got, slices.Concat(own, added)) {
			t.Errorf("%q and %q give %q", own, added, got)
		}
		if len(added) == 0 && bytes.HasSuffix(own, []byte("\n")) && !bytes.Equal(got, own) {
			t.Errorf("%q comes back as %q", own, got)
		}
	})
}
