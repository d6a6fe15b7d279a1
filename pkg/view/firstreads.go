package view

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/snapshot"
)

// firstReadsTime covers a restore and a first command, also under emulation.
const firstReadsTime = 10 * time.Second

// firstReads notes which windows of a view were read soon after its first read.
type firstReads struct {
	ended atomic.Bool

	mu      sync.Mutex
	began   time.Time
	windows []int64
}

func (f *firstReads) note(offset int64) {
	if f.ended.Load() {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.began.IsZero() {
		f.began = time.Now()
	}
	if len(f.windows) == snapshot.MaxFirstReads || time.Since(f.began) > firstReadsTime {
		f.ended.Store(true)
	} else if window := offset / snapshot.WindowBytes; !slices.Contains(f.windows, window) {
		f.windows = append(f.windows, window)
	}
}

func (f *firstReads) list() []int64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.windows)
}
