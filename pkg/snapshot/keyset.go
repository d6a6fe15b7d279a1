package snapshot

import (
	"crypto/rand"

	"github.com/bits-and-blooms/bloom/v3"
)

const (
	// exactKeys is how many keys are held as they are, so that a small store needs no filter.
	exactKeys = 20_000
	// This filter of 32 MiB is wrong about one key in 2,700 once it holds ten million, and one in 3 at ten times that.
	filterBits   = 1 << 28
	filterHashes = 4
)

// keySet holds any number of keys in a fixed space. It may have more than it was given, but never
// fewer. Each errs about other keys, so what one round of collection keeps by mistake, a later removes.
type keySet struct {
	exact  map[string]bool
	filter *bloom.BloomFilter
	salt   string
}

func newKeySet() *keySet { return &keySet{exact: map[string]bool{}, salt: rand.Text()} }

func (s *keySet) add(key string) {
	if len(s.exact) < exactKeys {
		s.exact[key] = true
		return
	}
	if s.filter == nil {
		s.filter = bloom.New(filterBits, filterHashes)
	}
	s.filter.AddString(s.salt + key)
}

func (s *keySet) has(key string) bool {
	return s.exact[key] || s.filter != nil && s.filter.TestString(s.salt+key)
}
