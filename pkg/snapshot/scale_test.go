package snapshot

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"iter"
	"path"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/objects"
)

const chunksPerSnapshot = 1000

// endless is a store that holds nothing, and works out what it is asked for. Of every
// ten snapshots' worth of chunks, nine are needed.
type endless struct {
	objects.Store
	space   *Space
	objects int
	// numbers has those of the live snapshots, by digest.
	numbers map[string]int

	trashed, lost atomic.Int64
	peakHeap      uint64
}

func chunkNumbered(n int) []byte { return binary.BigEndian.AppendUint64(make([]byte, 24), uint64(n)) }

func manifestNumbered(n int) (*Manifest, error) {
	file := &snapshotv1.File{Size: chunksPerSnapshot * WindowBytes}
	firstPage := append([]byte{1}, make([]byte, 31)...)
	for i := range chunksPerSnapshot {
		id := chunkNumbered(n*chunksPerSnapshot + i)
		file.Chunks = append(file.Chunks, &snapshotv1.Chunk{Window: int64(i), Pages: firstPage, Id: id})
	}
	return NewManifest(&snapshotv1.Manifest{Files: map[string]*snapshotv1.File{DiskFile: file}})
}

func isLive(snapshot int) bool { return snapshot%10 != 0 }

func newEndless(t failer, objects int) (*endless, Ledger) {
	s := &endless{space: Private(nil, "s", "k", testKey), objects: objects, numbers: map[string]int{}}
	ledger := forgetful{&record{between: func() error { return nil }}}
	for n := range objects / chunksPerSnapshot {
		if isLive(n) {
			digest := must(manifestNumbered(n))(t).Digest
			s.numbers[digest] = n
			ledger.live = append(ledger.live, &snapshotv1.Ref{KeyId: "k", Digest: digest})
		}
	}
	return s, ledger
}

// forgetful keeps no notes, which Postgres would.
type forgetful struct{ *record }

func (forgetful) Note(context.Context, []string) error { return nil }

func (s *endless) Open(_ context.Context, key string) (io.ReadCloser, error) {
	m, err := manifestNumbered(s.numbers[path.Base(key)])
	if err != nil {
		return nil, err
	}
	return io.NopCloser(bytes.NewReader(m.Bytes)), nil
}

func (s *endless) List(_ context.Context, prefix string) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for n := 0; prefix == "s/" && n < s.objects && yield(s.space.chunkPath(chunkNumbered(n)), nil); n++ {
			if n%(s.objects/4) == s.objects/4-1 {
				var stats runtime.MemStats
				runtime.GC()
				runtime.ReadMemStats(&stats)
				s.peakHeap = max(s.peakHeap, stats.HeapAlloc)
			}
		}
	}
}

func (s *endless) Move(_ context.Context, from, _ string) error {
	var n int
	if _, err := fmt.Sscanf(path.Base(from), "%x", &n); err != nil {
		return err
	}
	s.trashed.Add(1)
	if isLive(n / chunksPerSnapshot) {
		s.lost.Add(1)
	}
	return nil
}

func TestCollectLosesNothingPastTheKeysThatItHoldsExactly(t *testing.T) {
	const count = 2 * exactKeys
	store, ledger := newEndless(t, count)
	must(0, Collect(t.Context(), store, "s", ledger))(t)
	if trashed, lost := store.trashed.Load(), store.lost.Load(); lost > 0 || trashed < count/10-5 {
		t.Errorf("%d of %d objects were trashed, and %d of those were needed", trashed, count, lost)
	}
}

func BenchmarkCollect(b *testing.B) {
	for _, count := range []int{1_000_000, 10_000_000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			store, ledger := newEndless(b, count)
			for b.Loop() {
				store.trashed.Store(0)
				must(0, Collect(b.Context(), store, "s", ledger))(b)
			}
			if store.lost.Load() > 0 {
				b.Fatal("needed objects were trashed")
			}
			b.ReportMetric(float64(store.peakHeap)/(1<<20), "MiB-held")
			b.ReportMetric(100*float64(store.trashed.Load())/float64(count/10), "%-of-garbage")
		})
	}
}
