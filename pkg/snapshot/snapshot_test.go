package snapshot

import (
	"bytes"
	"context"
	"flag"
	"io"
	"io/fs"
	"iter"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/sparse"
)

func init() { _ = flag.Set("rapid.seed", "1") }

// memory is a store for the tests that run thousands of steps.
type memory struct {
	objects.Store
	mu   sync.Mutex
	data map[string][]byte
}

func newMemory() *memory { return &memory{data: map[string][]byte{}} }

func (m *memory) with(do func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return do()
}

func (m *memory) Put(_ context.Context, key string, data []byte) error {
	return m.with(func() error { m.data[key] = data; return nil })
}

func (m *memory) Open(_ context.Context, key string) (r io.ReadCloser, err error) {
	err = m.with(func() error {
		if r = io.NopCloser(bytes.NewReader(m.data[key])); m.data[key] == nil {
			return fs.ErrNotExist
		}
		return nil
	})
	return r, err
}

func (m *memory) Has(ctx context.Context, key string) (bool, error) {
	_, err := m.Open(ctx, key)
	return err == nil, nil
}

func (m *memory) Move(_ context.Context, from, to string) error {
	return m.with(func() error { m.data[to] = m.data[from]; delete(m.data, from); return nil })
}

func (m *memory) Delete(_ context.Context, key string) error {
	return m.with(func() error { delete(m.data, key); return nil })
}

func (m *memory) PutStream(ctx context.Context, key string, r io.Reader) error {
	data, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	return m.Put(ctx, key, data)
}

func (m *memory) List(_ context.Context, prefix string) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		for _, key := range slices.Sorted(maps.Keys(m.data)) {
			if strings.HasPrefix(key, prefix) && !yield(key, nil) {
				return
			}
		}
	}
}

type failer interface {
	Helper()
	Fatal(...any)
}

func must[T any](v T, err error) func(failer) T {
	return func(t failer) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

type buffer []byte

func (b buffer) WriteAt(p []byte, at int64) (int, error) { return copy(b[at:], p), nil }

var testKey = bytes.Repeat([]byte{7}, 32)

func TestOnlyPagesWithDataAreStoredAndTheyComeBack(t *testing.T) {
	ctx := t.Context()
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{1, page, WindowBytes, 2*WindowBytes + 5000}).Draw(t, "size")
		data := make([]byte, size)
		for range rapid.IntRange(0, 6).Draw(t, "writes") {
			at := rapid.IntRange(0, size-1).Draw(t, "at")
			copy(data[at:], bytes.Repeat([]byte{rapid.ByteMax(2).Draw(t, "byte")}, rapid.IntRange(1, WindowBytes+1).Draw(t, "length")))
		}
		withData := 0
		for p := range slices.Chunk(data, page) {
			withData += min(1, int(slices.Max(p)))
		}
		space := Private(newMemory(), "s", "k", testKey)
		described := space.Describe(data)
		must(NewManifest(&snapshotv1.Manifest{Files: map[string]*snapshotv1.File{"f": described}}))(t)
		if pages := sparse.Total(Extents(described)) / page; int(pages) != withData {
			t.Fatalf("%d pages are stored, and %d have data", pages, withData)
		}
		must(space.Upload(ctx, described, bytes.NewReader(data)))(t)
		if again := must(space.Upload(ctx, described, bytes.NewReader(data)))(t); again != 0 {
			t.Fatalf("the same again added %d bytes", again)
		}
		got := make(buffer, size)
		must(0, space.Download(ctx, described, got))(t)
		if !bytes.Equal(got, data) {
			t.Fatal("it came back changed")
		}
	})
}

func TestNoWrongChunkIsTaken(t *testing.T) {
	ctx, data := t.Context(), append(bytes.Repeat([]byte("a"), WindowBytes), "b"...)
	file := bytes.NewReader(data)
	store, names := newMemory(), map[string]bool{}
	for _, space := range []*Space{Public(store, "s"), Private(store, "s", "k", testKey), Private(store, "s", "l", make([]byte, 32))} {
		described := space.Describe(data)
		must(space.Upload(ctx, described, file))(t)
		key := space.chunkPath(described.Chunks[0].Id)
		names[filepath.Base(key)] = true
		whole := store.data[key]
		for _, wrong := range [][]byte{nil, {}, whole[:len(whole)-1], append(slices.Clone(whole), 0), store.data[space.chunkPath(described.Chunks[1].Id)]} {
			store.data[key] = wrong
			if err := space.Download(ctx, described, make(buffer, len(data))); !apierr.Damaged.Has(err) || !strings.Contains(err.Error(), key) {
				t.Errorf("%.20q in place of %s gave %v", wrong, key, err)
			}
		}
	}
	if len(names) != 3 {
		t.Error("a chunk's name is the same under another key")
	}
}

// These are objects of format 1, which every later release must read.
func TestFormat1(t *testing.T) {
	store := must(objects.Open(t.Context(), must(filepath.Abs("testdata/format1"))(t)))(t)
	space := Private(store, "store", "key", testKey)
	m := must(space.GetManifest(t.Context(), filepath.Base(must(filepath.Glob("testdata/format1/store/key/manifests/*"))(t)[0])))(t)
	origin := must(space.Public().GetManifest(t.Context(), m.Origin))(t)
	got := make(buffer, m.Files["memory"].Size)
	must(0, space.Public().Download(t.Context(), origin.Files["memory"], got))(t)
	must(0, space.Download(t.Context(), m.Files["memory"], got))(t)
	if want := strings.Repeat("o", WindowBytes) + strings.Repeat("s", page) + "end"; string(got) != want {
		t.Errorf("got %d bytes that end %q", len(got), got[len(got)-8:])
	}
}

func FuzzManifest(f *testing.F) {
	chunk := &snapshotv1.Chunk{Window: 1, Pages: append([]byte{5}, make([]byte, 31)...), Id: testKey}
	f.Add(must(NewManifest(&snapshotv1.Manifest{Files: map[string]*snapshotv1.File{"f": {Size: 2 << 20, Chunks: []*snapshotv1.Chunk{chunk}}}}))(f).Bytes)
	for _, bad := range []*snapshotv1.Manifest{
		{Origin: "../x"}, {Disks: map[string]string{"root": "../x"}}, {Files: map[string]*snapshotv1.File{"../x": {}}},
		{Files: map[string]*snapshotv1.File{"f": {Size: 1<<20 + page, Chunks: []*snapshotv1.Chunk{chunk}}}},
		{Files: map[string]*snapshotv1.File{"f": {Size: 2 << 20, Chunks: slices.Repeat([]*snapshotv1.Chunk{chunk}, WindowPages+1)}}},
		{Files: map[string]*snapshotv1.File{"f": {Size: 2 << 20, Chunks: []*snapshotv1.Chunk{chunk, {Pages: chunk.Pages, Id: testKey}}}}},
		{Files: map[string]*snapshotv1.File{"f": {Size: 1 << 20, Chunks: []*snapshotv1.Chunk{{Shift: 254, Pages: chunk.Pages, Id: testKey}}}}},
	} {
		if _, err := NewManifest(bad); err == nil {
			f.Errorf("%v was taken", bad)
		}
	}
	if _, err := parseManifest([]byte{ManifestFormat + 1}); !apierr.Incompatible.Has(err) {
		f.Errorf("a later format gave %v", err)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := parseManifest(data)
		if err != nil {
			return
		}
		for name, file := range m.Files {
			for _, e := range Extents(file) {
				if e.Offset < 0 || e.Length <= 0 || e.End() >= file.Size+page || !filepath.IsLocal(name) {
					t.Fatalf("%q of %d bytes has %v", name, file.Size, e)
				}
			}
		}
	})
}

func FuzzChunk(f *testing.F) {
	space := Public(nil, "")
	id := space.ChunkID([]byte("data"))
	f.Add(space.seal(id, []byte("data")))
	f.Fuzz(func(t *testing.T, object []byte) {
		if data, err := space.unseal(id, object); err == nil && string(data) != "data" {
			t.Fatalf("%q was taken", data)
		}
	})
}

func TestCheckPlatform(t *testing.T) {
	saved := &snapshotv1.Platform{Vmm: "firecracker", VmmVersion: "1.16.1", Cpu: "a", HostKernel: "6.1", AgentProtocol: 2}
	for want, here := range map[string]*snapshotv1.Platform{
		"":                 {Vmm: "firecracker", VmmVersion: "1.16.2", Cpu: "a", HostKernel: "6.18", AgentProtocol: 3},
		"firecracker 1.17": {Vmm: "firecracker", VmmVersion: "1.17.0", Cpu: "a", AgentProtocol: 2},
		"(emulated)":       {Vmm: "qemu", VmmVersion: "1.16.1", Emulated: true, Cpu: "a", AgentProtocol: 2},
		`has "b"`:          {Vmm: "firecracker", VmmVersion: "1.16.1", Cpu: "b", AgentProtocol: 2},
		"protocol 2":       {Vmm: "firecracker", VmmVersion: "1.16.1", Cpu: "a", AgentProtocol: 1},
	} {
		if err := CheckPlatform(saved, here); (err == nil) != (want == "") || !strings.Contains(apierr.Message(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	upgraded := &snapshotv1.Platform{Vmm: "firecracker", VmmVersion: "1.17.0", Cpu: "a", AgentProtocol: 2}
	held, other := CheckPlatform(saved, upgraded, "1.14.2", "1.16.0"), CheckPlatform(saved, upgraded, "1.1.6")
	if held != nil || other == nil {
		t.Errorf("with its version held: %v; with another: %v", held, other)
	}
	older, newer := &snapshotv1.Platform{CpuFeatures: []string{"avx"}}, &snapshotv1.Platform{CpuFeatures: []string{"avx", "avx2"}}
	if up, down := CheckPlatform(older, newer), CheckPlatform(newer, older); up != nil || !strings.Contains(apierr.Message(down), "lacks: avx2") {
		t.Errorf("to more features: %v; to fewer: %v", up, down)
	}
}
