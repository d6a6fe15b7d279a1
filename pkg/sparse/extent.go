package sparse

import (
	"cmp"
	"slices"
)

// PageSize is the unit in which guest memory is tracked.
const PageSize = 4096

// Extent is a range of bytes.
type Extent struct{ Offset, Length int64 }

// End is the offset after the extent.
func (e Extent) End() int64 { return e.Offset + e.Length }

// Append adds e after the last of extents, joining the two if they touch.
func Append(extents []Extent, e Extent) []Extent {
	if n := len(extents); n > 0 && extents[n-1].End() >= e.Offset {
		extents[n-1].Length = max(extents[n-1].End(), e.End()) - extents[n-1].Offset
		return extents
	}
	return append(extents, e)
}

// Total is the bytes in extents.
func Total(extents []Extent) (n int64) {
	for _, e := range extents {
		n += e.Length
	}
	return n
}

// Pages returns the whole pages that any of the extents touch, in order.
func Pages(extents []Extent) (pages []Extent) {
	for _, e := range slices.SortedFunc(slices.Values(extents), func(a, b Extent) int { return cmp.Compare(a.Offset, b.Offset) }) {
		start, end := e.Offset/PageSize*PageSize, (e.End()+PageSize-1)/PageSize*PageSize
		pages = Append(pages, Extent{start, end - start})
	}
	return pages
}
