package layer

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/snapshot"
)

const (
	// Transfers is how many chunks of one layer move at once.
	Transfers = 16
	// fetchDeadline frees a chunk for another try when the store hangs.
	fetchDeadline = 30 * time.Second
)

// Source gives the space of a key, for chunks to be fetched from.
type Source func(ctx context.Context, keyID string) (*snapshot.Space, error)

// From is the source of a space's chunks, and of those in the spaces that it leads to.
func From(space *snapshot.Space) Source {
	return func(_ context.Context, keyID string) (*snapshot.Space, error) { return space.Under(keyID), nil }
}

// Keys gets a tenant's space. It is only called if the store is needed.
type Keys func(context.Context) (*snapshot.Space, error)

// Source asks for the key when a chunk is first needed, and keeps it for as long as it is itself kept.
func (k Keys) Source() Source {
	var known atomic.Pointer[snapshot.Space]
	var asking singleflight.Group
	return func(ctx context.Context, keyID string) (*snapshot.Space, error) {
		if space := known.Load(); space != nil {
			return space.Under(keyID), nil
		}
		given, err, _ := asking.Do("", func() (any, error) { return k(context.WithoutCancel(ctx)) })
		if err != nil {
			return nil, err
		}
		space := given.(*snapshot.Space)
		// That is only what an old broker has to offer, and the next may be new.
		if space.KeyID() != snapshot.PublicKeyID {
			known.Store(space)
		}
		return space.Under(keyID), nil
	}
}

// Fetch makes sure that a sound copy of a chunk is here. It is fetched once, however many ask.
func (s *Store) Fetch(ctx context.Context, source Source, c Chunk) error {
	_, err := s.fetch(ctx, source, c)
	return err
}

func (s *Store) fetch(ctx context.Context, source Source, c Chunk) ([]byte, error) {
	if s.chunks.isHere(c.ID) {
		if data, err := s.chunks.get(c); err == nil {
			return data, nil
		}
	}
	space, err := source(ctx, c.KeyID)
	if err != nil {
		return nil, err
	}
	fetched := s.fetching.DoChan(string(c.ID[:]), func() (any, error) {
		// Others may be waiting for it, so it does not end with this caller.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), fetchDeadline)
		defer cancel()
		data, err := space.GetChunk(ctx, c.ID[:], c.bytes())
		if err != nil {
			return nil, err
		}
		return data, s.chunks.put(c, data)
	})
	select {
	case result := <-fetched:
		data, _ := result.Val.([]byte)
		return data, result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// FetchAll fetches those chunks that are not here, in their order and some at once.
// A damaged one does not keep the others from coming.
func (s *Store) FetchAll(ctx context.Context, source Source, chunks []Chunk, atOnce int) error {
	var damage atomic.Pointer[error]
	err := each(ctx, chunks, atOnce, func(ctx context.Context, c Chunk) error {
		if s.chunks.isHere(c.ID) {
			return nil
		}
		err := s.Fetch(ctx, source, c)
		if apierr.Damaged.Has(err) {
			damage.Store(&err)
			return nil
		}
		return err
	})
	if err == nil && damage.Load() != nil {
		return *damage.Load()
	}
	return err
}

func each(ctx context.Context, chunks []Chunk, atOnce int, do func(context.Context, Chunk) error) error {
	group, going := errgroup.WithContext(ctx)
	group.SetLimit(atOnce)
	for _, c := range chunks {
		if going.Err() == nil {
			group.Go(func() error { return do(going, c) })
		}
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

// Upload stores those chunks of a merged layer's file that the space lacks, and says how many bytes that added.
// The chunks in known are taken to be there.
func (s *Store) Upload(ctx context.Context, space *snapshot.Space, file *snapshotv1.File, known map[ChunkID]bool) (int64, error) {
	var unknown []Chunk
	seen := map[ChunkID]bool{}
	for _, c := range file.Chunks {
		if id := ChunkID(c.Id); !known[id] && !seen[id] {
			seen[id] = true
			unknown = append(unknown, chunkOf(space.KeyID(), c))
		}
	}
	var added atomic.Int64
	err := each(ctx, unknown, Transfers, func(ctx context.Context, c Chunk) error {
		// One that is not here may still be in the store's trash.
		n, err := space.PutChunk(ctx, c.ID[:], func() ([]byte, error) { return s.fetch(ctx, From(space), c) })
		added.Add(n)
		return err
	})
	return added.Load(), err
}

// Lacking lists the chunks under a pin that are not here: those that a restore is likely to read first, and the rest.
func (s *Store) Lacking(pin string) (first, rest []Chunk, err error) {
	e, err := s.find(pin)
	if err != nil {
		return nil, nil, err
	}
	stack := s.stack(e)
	lowest := stack[len(stack)-1]
	s.mu.Lock()
	held := lowest.chunks
	s.mu.Unlock()
	if held == nil && len(stack) > 1 && len(s.stack(e)) < len(stack) {
		return s.Lacking(pin) // It has just been merged, and what was below it removed.
	}
	lacking := map[ChunkID]bool{}
	for _, c := range held {
		if !lacking[c.ID] && !s.chunks.isHere(c.ID) {
			lacking[c.ID] = true
			rest = append(rest, c.Chunk)
		}
	}
	if len(rest) == 0 {
		return nil, nil, nil
	}
	table, err := s.dir.readTable(lowest.id)
	if err != nil {
		return nil, nil, err
	}
	x := indexOf(table)
	for _, n := range table.Parts[len(table.Parts)-1].File.FirstReads {
		for _, p := range x[n] {
			if lacking[p.ID] {
				delete(lacking, p.ID)
				first = append(first, p.Chunk)
			}
		}
	}
	return first, slices.DeleteFunc(rest, func(c Chunk) bool { return !lacking[c.ID] }), nil
}

// Verify reads all of a merged layer's chunks, and fails unless they are here and sound.
func (s *Store) Verify(pin string) error {
	table, err := s.Table(pin)
	if err != nil {
		return err
	}
	for _, part := range table.Parts {
		for _, c := range part.File.Chunks {
			if _, err := s.chunks.get(chunkOf(part.KeyId, c)); err != nil {
				return err
			}
		}
	}
	return nil
}
