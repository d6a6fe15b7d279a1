package layer

import (
	"math/bits"

	"github.com/airlock/airlock/pkg/snapshot"
)

const windowPages = snapshot.WindowPages

// bitmap has a bit for each page of a window or a chunk, lowest first.
type bitmap [windowPages / 8]byte

func (b *bitmap) has(i int) bool { return b[i/8]&(1<<(i%8)) != 0 }
func (b *bitmap) set(i int)      { b[i/8] |= 1 << (i % 8) }
func (b *bitmap) unset(i int)    { b[i/8] &^= 1 << (i % 8) }

// before counts the bits below the ith.
func (b *bitmap) before(i int) (count int) {
	for _, whole := range b[:i/8] {
		count += bits.OnesCount8(whole)
	}
	if i%8 > 0 {
		count += bits.OnesCount8(b[i/8] << (8 - i%8))
	}
	return count
}

func (b *bitmap) count() int { return b.before(windowPages) }

func (b *bitmap) add(other *bitmap) {
	for i := range b {
		b[i] |= other[i]
	}
}

func (b *bitmap) remove(other *bitmap) {
	for i := range b {
		b[i] &^= other[i]
	}
}

// runs yields the start and the end of each stretch of set bits.
func (b bitmap) runs(yield func(from, to int) bool) {
	for from := 0; from < windowPages; from++ {
		to := from
		for to < windowPages && b.has(to) {
			to++
		}
		if to > from && !yield(from, to) {
			return
		}
		from = to
	}
}
