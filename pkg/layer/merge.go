package layer

import (
	"bytes"
	"context"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/snapshot"
)

// mostPerWindow is how many chunks a merge leaves in a window, which bounds the fetches for one read.
const mostPerWindow = 8

// Merge turns a sealed layer, and those below it, into chunks of a space. It reads only the
// pages that were written since the last merge, and a few beside them. It needs no object store.
func (s *Store) Merge(ctx context.Context, pin string, space *snapshot.Space) error {
	e, err := s.find(pin)
	if err != nil {
		return err
	}
	return s.mergeAll(ctx, s.stack(e), space)
}

// MergeBelow is Merge for all that is under a top.
func (s *Store) MergeBelow(ctx context.Context, pin string, space *snapshot.Space) error {
	e, err := s.find(pin)
	if err != nil {
		return err
	}
	return s.mergeAll(ctx, s.stack(e)[1:], space)
}

func (s *Store) mergeAll(ctx context.Context, stack []*entry, space *snapshot.Space) error {
	for _, e := range slices.Backward(stack) {
		if err := s.mergeOne(ctx, e, space); err != nil {
			return err
		}
	}
	return nil
}

// mergeOne needs the layer below to be merged.
func (s *Store) mergeOne(ctx context.Context, e *entry, space *snapshot.Space) error {
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	s.mu.Lock()
	merged := e.merged
	s.mu.Unlock()
	if merged {
		return nil
	}
	sealed, err := NewReader(s.dir).Open(e.id, false)
	if err != nil {
		return err
	}
	defer sealed.Close()
	table := new(layerv1.Table)
	if sealed.below != nil {
		if table, err = s.dir.readTable(sealed.below.id); err != nil {
			return err
		}
	}
	table.Size = sealed.size
	if n := len(table.Parts); n == 0 || table.Parts[n-1].KeyId != space.KeyID() {
		table.Parts = append(table.Parts, &layerv1.Part{KeyId: space.KeyID(), File: new(snapshotv1.File)})
	}
	own := table.Parts[len(table.Parts)-1].File
	m := &merge{chunks: s.chunks, space: space, sealed: sealed}
	defer func() { s.chunks.release(m.made...) }()
	if own.Chunks, err = m.run(ctx, own.Chunks); err != nil {
		return err
	}
	own.Size = sealed.size
	if err := s.writeTable(e.id, table); err != nil {
		return err
	}
	s.settle(e, table)
	return nil
}

// merge makes the chunks of one sealed layer.
type merge struct {
	chunks *chunkSet
	space  *snapshot.Space
	sealed *Layer

	mu   sync.Mutex
	made []*cached
}

// run gives the chunks that take the place of the earlier ones.
func (m *merge) run(ctx context.Context, earlier []*snapshotv1.Chunk) ([]*snapshotv1.Chunk, error) {
	windows := map[int64][]*snapshotv1.Chunk{}
	for _, c := range earlier {
		windows[c.Window] = append(windows[c.Window], c)
	}
	written := slices.Sorted(maps.Keys(m.sealed.marks.windows))
	results := make([][]*snapshotv1.Chunk, len(written))
	var next atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range min(runtime.GOMAXPROCS(0), 8) {
		group.Go(func() (err error) {
			now, before := make([]byte, snapshot.WindowBytes), make([]byte, snapshot.WindowBytes)
			for i := next.Add(1) - 1; i < int64(len(written)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				if results[i], err = m.window(written[i], windows[written[i]], now, before); err != nil {
					return err
				}
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for i, n := range written {
		windows[n] = results[i]
	}
	var all []*snapshotv1.Chunk
	for _, n := range slices.Sorted(maps.Keys(windows)) {
		all = append(all, windows[n]...)
	}
	return all, nil
}

// window adds one chunk with a window's changes. Earlier chunks that are no larger go into it too,
// so a small change stores little, and a window's chunks stay few. now and before are room to work in.
func (m *merge) window(n int64, earlier []*snapshotv1.Chunk, now, before []byte) ([]*snapshotv1.Chunk, error) {
	taken, err := m.changes(n, now, before)
	if err != nil || taken == (bitmap{}) {
		return earlier, err
	}
	var kept []*snapshotv1.Chunk
	hidden := taken
	for older, c := range slices.Backward(earlier) {
		visible := bitmap(c.Pages)
		visible.remove(&hidden)
		hidden.add(&visible)
		small := visible.count() <= taken.count()
		mostlyHidden := 2*visible.count() < snapshot.PagesIn(c)
		tooMany := older+len(kept)+2 > mostPerWindow
		// A chunk that is not here stays as it is.
		if (small || mostlyHidden || tooMany) && m.readBelow(n, visible, now) == nil {
			taken.add(&visible)
		} else {
			kept = append(kept, c)
		}
	}
	slices.Reverse(kept)

	data := before[:0]
	for from, to := range taken.runs {
		data = append(data, now[from*page:to*page]...)
	}
	c := &snapshotv1.Chunk{Window: n, Pages: taken[:], Id: m.space.ChunkID(data)}
	held := m.chunks.hold(chunkOf(m.space.KeyID(), c))
	m.mu.Lock()
	m.made = append(m.made, held)
	m.mu.Unlock()
	return append(kept, c), m.chunks.put(held.Chunk, data)
}

// changes reads a window's written pages into now, and says which differ from what is below.
// Where that is not here, they all count as different.
func (m *merge) changes(n int64, now, before []byte) (bitmap, error) {
	written := m.sealed.marks.window(n)
	changed := written
	for from, to := range written.runs {
		if _, err := m.sealed.data.ReadAt(now[from*page:to*page], n*snapshot.WindowBytes+int64(from)*page); err != nil {
			return changed, err
		}
		if m.sealed.below.readPages(before[from*page:to*page], n*windowPages+int64(from)) != nil {
			continue
		}
		for i := from; i < to; i++ {
			if bytes.Equal(now[i*page:][:page], before[i*page:][:page]) {
				changed.unset(i)
			}
		}
	}
	return changed, nil
}

func (m *merge) readBelow(n int64, pages bitmap, into []byte) error {
	for from, to := range pages.runs {
		if err := m.sealed.below.readPages(into[from*page:to*page], n*windowPages+int64(from)); err != nil {
			return err
		}
	}
	return nil
}
