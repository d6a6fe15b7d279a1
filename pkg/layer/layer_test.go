package layer

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/snapshot"
)

func init() { _ = flag.Set("rapid.seed", "1") }

type failer interface {
	Helper()
	Fatal(...any)
}

func check(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](v T, err error) func(failer) T {
	return func(t failer) T {
		t.Helper()
		check(t, err)
		return v
	}
}

func noise(seed uint64, size int) []byte {
	data := make([]byte, size)
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	_, _ = rand.NewChaCha8(key).Read(data)
	return data
}

// bench is a worker's layers, a reader as the view server has one, and an object store.
type bench struct {
	t      failer
	dir    string
	store  *Store
	reader *Reader
	space  *snapshot.Space
	pins   int
}

func newBench(t failer, dir string) *bench {
	check(t, objects.InitFolder(filepath.Join(dir, "objects")))
	blobs := must(objects.Open(context.Background(), filepath.Join(dir, "objects")))(t)
	b := &bench{t: t, dir: dir, space: snapshot.Private(blobs, "store", "key", make([]byte, 32))}
	b.restart()
	return b
}

func (b *bench) restart() {
	b.store = must(Open(Dir(filepath.Join(b.dir, "state")), os.Getuid()))(b.t)
	b.reader = NewReader(b.store.dir)
}

func (b *bench) newPin() string {
	b.pins++
	return filepath.Join(b.dir, fmt.Sprint(b.pins, PinSuffix))
}

// disk is a top, and what it must read as.
type disk struct {
	*bench
	pin  string
	top  *Layer
	want []byte
}

func (b *bench) newDisk(below string, want []byte) *disk {
	d := &disk{bench: b, pin: b.newPin(), want: slices.Clone(want)}
	check(b.t, b.store.Cover(d.pin, below, int64(len(want))))
	d.open()
	return d
}

func (d *disk) open() { d.top = must(d.reader.Open(must(ID(d.pin))(d.t), true))(d.t) }

// retry does what the view server and the worker do about a chunk that is not here.
func (b *bench) retry(try func() error) {
	for {
		err := try()
		missing, ok := errors.AsType[*MissingError](err)
		if !ok {
			check(b.t, err)
			return
		}
		if !b.reader.Refresh() {
			check(b.t, b.store.Fetch(context.Background(), From(b.space), missing.Chunk))
		}
	}
}

func (d *disk) write(at int, data []byte) {
	d.retry(func() error {
		_, err := d.top.WriteAt(data, int64(at))
		return err
	})
	copy(d.want[at:], data)
}

func (d *disk) expect(at, length int) {
	got := bytes.Repeat([]byte{0xEE}, length)
	d.retry(func() error {
		_, err := d.top.ReadAt(got, int64(at))
		return err
	})
	if !bytes.Equal(got, d.want[at:at+length]) {
		d.t.Fatal("wrong bytes among the ", length, " at ", at)
	}
}

// seal returns a pin of what the disk now holds.
func (d *disk) seal() string {
	sealed, before := d.newPin(), d.top
	check(d.t, os.Link(d.pin, sealed))
	check(d.t, d.store.Cover(d.pin, d.pin, int64(len(d.want))))
	d.open()
	before.Close()
	return sealed
}

// publish merges and uploads a sealed layer.
func (b *bench) publish(pin string) (part *layerv1.Part, added int64) {
	check(b.t, b.store.Merge(context.Background(), pin, b.space))
	parts := must(b.store.Table(pin))(b.t).Parts
	return parts[0], must(b.store.Upload(context.Background(), b.space, parts[0].File, nil))(b.t)
}

func (b *bench) files() []string {
	return slices.Concat(must(filepath.Glob(b.store.dir.chunks()+"/*"))(b.t), must(filepath.Glob(b.store.dir.layers()+"/*"))(b.t))
}

func TestLayersReadAsAPlainArrayDoes(t *testing.T) {
	const size = 2*snapshot.WindowBytes + 16*page
	root := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir := must(os.MkdirTemp(root, ""))(t)
		defer os.RemoveAll(dir)
		b := newBench(t, dir)
		disks := []*disk{b.newDisk("", make([]byte, size))}
		var stored []*snapshotv1.Chunk
		pick := func(t *rapid.T) *disk { return disks[rapid.IntRange(0, len(disks)-1).Draw(t, "disk")] }
		span := func(t *rapid.T) (at, length int) {
			unit := rapid.SampledFrom([]int{1, 512, page, page, 16 * page}).Draw(t, "unit")
			at = rapid.IntRange(0, size/unit-1).Draw(t, "at") * unit
			return at, min(size-at, rapid.IntRange(1, 40).Draw(t, "units")*unit)
		}
		add := func(below string, want []byte) {
			if disks = append(disks, b.newDisk(below, want)); len(disks) > 3 {
				disks[0].top.Close()
				check(t, os.Remove(disks[0].pin))
				disks = disks[1:]
			}
			check(t, os.Remove(below))
		}
		write := func(t *rapid.T) {
			at, length := span(t)
			pick(t).write(at, noise(rapid.Uint64Max(3).Draw(t, "content"), length))
		}
		t.Repeat(map[string]func(*rapid.T){
			"write": write, "write too": write, "write more": write,
			"read": func(t *rapid.T) { pick(t).expect(span(t)) },
			"discard": func(t *rapid.T) {
				d := pick(t)
				at, length := span(t)
				d.retry(func() error { return d.top.Discard(int64(at), int64(length)) })
				clear(d.want[at : at+length])
			},
			"seal": func(t *rapid.T) { check(t, os.Remove(pick(t).seal())) },
			"fork": func(t *rapid.T) {
				d := pick(t)
				add(d.seal(), d.want)
			},
			"merge": func(t *rapid.T) { check(t, b.store.MergeBelow(t.Context(), pick(t).pin, b.space)) },
			"store and restore": func(t *rapid.T) {
				d := pick(t)
				sealed := d.seal()
				part, _ := b.publish(sealed)
				stored = part.File.Chunks
				check(t, b.store.FromChunks(sealed, part))
				add(sealed, d.want)
			},
			"damage": func(t *rapid.T) {
				if len(stored) == 0 {
					t.Skip()
				}
				path := b.store.dir.chunkFile(ChunkID(rapid.SampledFrom(stored).Draw(t, "chunk").Id))
				if data, err := os.ReadFile(path); err == nil {
					data[rapid.IntRange(0, len(data)-1).Draw(t, "byte")]++
					check(t, os.WriteFile(path, data, 0o644))
				}
			},
			"sweep":   func(*rapid.T) { b.store.Sweep() },
			"refresh": func(*rapid.T) { b.reader.Refresh() },
			"crash": func(t *rapid.T) {
				// A write whose pages are not yet in the map, and a merge that has not yet removed the old form.
				d := pick(t)
				n := int64(rapid.IntRange(0, size/page-1).Draw(t, "page"))
				if marked, _ := d.top.marks.run(n, 1); !marked {
					must(d.top.data.WriteAt(noise(9, page), n*page))(t)
				}
				sealed := d.seal()
				old := b.store.dir.file(must(ID(sealed))(t), "")
				aside := must(os.MkdirTemp(dir, ""))(t)
				names := []string{dataFile, mapFile, belowFile}
				for _, name := range names {
					check(t, os.Link(filepath.Join(old, name), filepath.Join(aside, name)))
					if must(b.store.dir.below(filepath.Base(old)))(t) == "" && name == mapFile {
						break
					}
				}
				check(t, b.store.Merge(t.Context(), sealed, b.space))
				for _, f := range must(os.ReadDir(aside))(t) {
					check(t, os.Rename(filepath.Join(aside, f.Name()), filepath.Join(old, f.Name())))
				}
				if rapid.Bool().Draw(t, "before the table") {
					check(t, os.Remove(filepath.Join(old, tableFile)))
				}
				check(t, os.Remove(sealed))
				b.restart()
				for _, d := range disks {
					d.top.Close()
					d.open()
				}
			},
		})
		for _, d := range disks {
			d.expect(0, size)
			d.top.Close()
			check(t, os.Remove(d.pin))
		}
		if b.store.Sweep(); len(b.files()) > 0 || b.store.ChunkBytes() != 0 {
			t.Fatal("with no pin left there are still ", b.files())
		}
	})
}

func TestHundredsOfSnapshotsStoreLittleAndLeaveFewChunks(t *testing.T) {
	const size = 4 * snapshot.WindowBytes
	d := newBench(t, t.TempDir()).newDisk("", make([]byte, size))
	d.write(0, noise(0, size))
	d.publish(d.seal())
	var total int64
	for i := range 300 {
		d.write(i*37%(size/page)*page, noise(uint64(i+1), page))
		sealed := d.seal()
		part, added := d.publish(sealed)
		total += added
		check(t, os.Remove(sealed))
		if chunks := len(part.File.Chunks); chunks > 4*mostPerWindow {
			t.Fatalf("snapshot %d has %d chunks", i, chunks)
		}
		d.reader.Refresh()
	}
	d.expect(0, size)
	if total > 300*8*page {
		t.Errorf("300 changes of one page stored %d bytes", total)
	}
	if depth := len(d.store.stack(must(d.store.find(d.pin))(t))); depth != 2 {
		t.Errorf("the top is %d layers deep", depth)
	}
}

func TestAnotherWorkerMergesWithoutFetchingAndFetchesFirstReadsFirst(t *testing.T) {
	const size = 4 * snapshot.WindowBytes
	here := newBench(t, t.TempDir()).newDisk("", make([]byte, size))
	here.write(0, noise(0, size))
	part, _ := here.publish(here.seal())
	part.File.FirstReads = []int64{2, 0}

	elsewhere := newBench(t, t.TempDir())
	elsewhere.space = here.space
	pin := elsewhere.newPin()
	check(t, elsewhere.store.FromChunks(pin, part))
	d := elsewhere.newDisk(pin, here.want)
	d.write(page, noise(1, page))
	if _, added := d.publish(d.seal()); added > 2*page || d.store.ChunkBytes() != page {
		t.Errorf("one page added %d bytes, with %d here", added, d.store.ChunkBytes())
	}
	first, rest, err := d.store.Lacking(d.pin)
	check(t, err)
	if len(first) != 2 || first[0].ID != ChunkID(part.File.Chunks[2].Id) || len(rest) != 2 {
		t.Errorf("it lacks %v first, and then %v", first, rest)
	}
	d.expect(0, size)
}

func TestAChunkThatIsDamagedEverywhereIsNamed(t *testing.T) {
	d := newBench(t, t.TempDir()).newDisk("", make([]byte, page))
	d.write(0, noise(0, page))
	sealed := d.seal()
	part, _ := d.publish(sealed)
	c := chunkOf(part.KeyId, part.File.Chunks[0])
	name := hex.EncodeToString(c.ID[:])
	check(t, os.WriteFile(d.store.dir.chunkFile(c.ID), make([]byte, page+sumBytes), 0o644))
	check(t, os.WriteFile(filepath.Join(d.dir, "objects/store/key/chunks", name), []byte{1, 2}, 0o644))
	for _, err := range []error{d.store.Verify(sealed), d.store.Fetch(t.Context(), From(d.space), c)} {
		if err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("got %v, want an error with %s", err, name)
		}
	}
}

func FuzzTable(f *testing.F) {
	chunk := &snapshotv1.Chunk{Shift: 255, Pages: append([]byte{3}, make([]byte, 31)...), Id: make([]byte, 32)}
	file := &snapshotv1.File{Size: 2 << 20, Chunks: []*snapshotv1.Chunk{chunk}}
	f.Add(must(proto.Marshal(&layerv1.Table{Size: file.Size, Parts: []*layerv1.Part{{File: file}}}))(f))
	f.Fuzz(func(t *testing.T, data []byte) {
		table, err := parseTable(binary.LittleEndian.AppendUint32(data, crc32.Checksum(data, castagnoli)))
		if err != nil {
			return
		}
		for n, pieces := range indexOf(table) {
			if n < 0 || n > table.Size/snapshot.WindowBytes+1 || pieces[0].Pages == 0 {
				t.Fatalf("window %d of %d bytes has %v", n, table.Size, pieces[0])
			}
		}
	})
}

func FuzzPin(f *testing.F) {
	f.Add(pinContent(strings.Repeat("a", 26)))
	f.Add([]byte("1 ../../etc\n"))
	path := filepath.Join(f.TempDir(), "pin")
	f.Fuzz(func(t *testing.T, content []byte) {
		check(t, os.WriteFile(path, content, 0o600))
		if id, err := ID(path); err == nil && (id != filepath.Base(id) || !filepath.IsLocal(id)) {
			t.Fatalf("%q was taken", id)
		}
	})
}
