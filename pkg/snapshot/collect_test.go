package snapshot

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
)

// record is a ledger with no grace period, so that only the protocol protects
// captures. Others act between any two of the collector's calls.
type record struct {
	clock        int
	trash        map[string]int
	live         []*snapshotv1.Ref
	disks, blobs []string
	captures     []*capturing
	between      func() error
}

type capturing struct {
	began int
	steps []func()
}

func (r *record) RipeBefore(context.Context) (time.Time, error) {
	before := r.clock + 1
	for _, c := range r.captures {
		before = min(before, c.began)
	}
	r.clock++ // What is noted from here on is later.
	return time.Unix(int64(before), 0), r.between()
}

func (r *record) Live(context.Context) (Live, error) {
	live := Live{Snapshots: slices.Clone(r.live), Disks: r.disks, Blobs: r.blobs}
	return live, r.between()
}

func (r *record) NotedBefore(_ context.Context, keys []string, t time.Time) (ripe []string, _ error) {
	for _, key := range keys {
		if noted, ok := r.trash[key]; ok && int64(noted) < t.Unix() {
			ripe = append(ripe, key)
		}
	}
	return ripe, r.between()
}

func (r *record) ForgetBefore(_ context.Context, t time.Time) error {
	maps.DeleteFunc(r.trash, func(_ string, noted int) bool { return int64(noted) < t.Unix() })
	return r.between()
}

func (r *record) Forget(_ context.Context, keys []string) error {
	for _, key := range keys {
		delete(r.trash, key)
	}
	return r.between()
}

func (r *record) Note(_ context.Context, keys []string) error {
	if err := r.between(); err != nil {
		return err
	}
	for _, key := range keys {
		if _, noted := r.trash[key]; !noted {
			r.trash[key] = r.clock
		}
	}
	return nil
}

func TestCollectSparesWhatCapturesNeed(t *testing.T) {
	ctx := t.Context()
	rapid.Check(t, func(t *rapid.T) {
		store, r := newMemory(), &record{trash: map[string]int{}}
		private := Private(store, "s", "k", testKey)
		// Few contents, so that captures keep finding their parts there.
		part := func(space *Space, origin string) (*Manifest, []func()) {
			data := []byte{rapid.ByteMax(1).Draw(t, "content")}
			file := &snapshotv1.File{Size: 1, Chunks: []*snapshotv1.Chunk{{Pages: append([]byte{1}, make([]byte, 31)...), Id: space.ChunkID(data)}}}
			m := must(NewManifest(&snapshotv1.Manifest{Origin: origin, Files: map[string]*snapshotv1.File{"f": file}}))(t)
			return m, []func(){func() { must(space.Upload(ctx, file, bytes.NewReader(data)))(t) }, func() { must(0, space.PutManifest(ctx, m))(t) }}
		}
		act := func() {
			r.clock++
			switch what := rapid.IntRange(0, 5).Draw(t, "what"); {
			case what == 0 && len(r.live) > 0:
				r.live = r.live[1:]
			case len(r.captures) == 0 || what == 1 && len(r.captures) < 2:
				origin, first := part(private.Public(), "")
				m, then := part(private, origin.Digest)
				r.captures = append(r.captures, &capturing{r.clock, append(slices.Concat(first, then), func() {
					r.live = append(r.live, &snapshotv1.Ref{KeyId: "k", Digest: m.Digest})
				})})
			default:
				i := what % len(r.captures)
				c := r.captures[i]
				c.steps[0]()
				if c.steps = c.steps[1:]; len(c.steps) == 0 {
					r.captures = slices.Delete(r.captures, i, i+1)
				}
			}
		}
		crash := errors.New("the collector died")
		r.between = func() error {
			for range rapid.IntRange(0, 3).Draw(t, "actions") {
				act()
			}
			return map[bool]error{true: crash}[rapid.IntRange(0, 15).Draw(t, "crash") == 7]
		}
		for range 30 {
			if err := Collect(ctx, store, "s", r); err != nil && !errors.Is(err, crash) {
				t.Fatal(err)
			}
			for _, ref := range r.live {
				m := must(private.GetManifest(ctx, ref.Digest))(t)
				origin := must(private.Public().GetManifest(ctx, m.Origin))(t)
				must(0, errors.Join(private.Download(ctx, m.Files["f"], buffer{0}), private.Public().Download(ctx, origin.Files["f"], buffer{0})))(t)
			}
		}
		r.live, r.captures, r.between = nil, nil, func() error { return nil }
		for range 5 {
			must(0, Collect(ctx, store, "s", r))(t)
		}
		if len(store.data)+len(r.trash) > 0 {
			t.Fatalf("%d objects and %d notes are left", len(store.data), len(r.trash))
		}
	})
}

func TestCollectKeepsWhatAnUnreadSnapshotMayNeed(t *testing.T) {
	store := newMemory()
	for _, key := range []string{"s/k/chunks/1", "s/public/chunks/2", "s/other/chunks/3"} {
		store.data[key] = []byte{ManifestFormat}
	}
	lost := &snapshotv1.Ref{KeyId: "k", Digest: strings.Repeat("0", 64)}
	r := &record{trash: map[string]int{}, live: []*snapshotv1.Ref{lost}, between: func() error { return nil }}
	for range 2 {
		if err := Collect(t.Context(), store, "s", r); err == nil || !strings.Contains(err.Error(), lost.Digest) {
			t.Errorf("got %v, want the manifest named", err)
		}
	}
	if left := slices.Sorted(maps.Keys(store.data)); !slices.Equal(left, []string{"s/k/chunks/1", "s/public/chunks/2"}) {
		t.Errorf("%q are left", left)
	}
}

func TestCollectReplacesNothingInTheTrash(t *testing.T) {
	store := newMemory()
	r := &record{trash: map[string]int{}, captures: []*capturing{{}}, between: func() error { return nil }}
	for _, content := range []string{"first", "second"} {
		store.data["s/k/chunks/1"] = []byte(content)
		must(0, Collect(t.Context(), store, "s", r))(t)
	}
	if got := string(store.data["s/trash/k/chunks/1"]); got != "first" {
		t.Errorf("the trash has %q", got)
	}
}
