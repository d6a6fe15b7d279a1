package snapshot

import (
	"bytes"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/airlock/airlock/pkg/apierr"
)

func cutDisk(t *testing.T, space *Space, data []byte) string {
	return must(space.CutDisk(t.Context(), digestOf(data), int64(len(data)), bytes.NewReader(data)))(t)
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func storedBytes(store *memory) (n int) {
	for _, object := range store.data {
		n += len(object)
	}
	return n
}

func TestVersionsOfADiskShareChunksThoughTheirFilesHaveMoved(t *testing.T) {
	store := newMemory()
	space := Public(store, "s")
	first := slices.Concat(noise(1, 16<<20), make([]byte, 3<<20), noise(2, 16<<20+100))
	second := slices.Concat(noise(3, 5*page), first[:8<<20], noise(4, 3*page), first[8<<20:])
	cutDisk(t, space, first)
	before := storedBytes(store)
	file := must(space.GetCutDisk(t.Context(), cutDisk(t, space, second)))(t).Files[DiskFile]
	if added := storedBytes(store) - before; added > 4<<20 {
		t.Errorf("eight new pages added %d bytes", added)
	}
	got := make(buffer, file.Size)
	must(0, space.Download(t.Context(), file, got))(t)
	if !bytes.Equal(got[:len(second)], second) {
		t.Error("it came back changed")
	}
}

func TestADiskWithOtherBytesThanAnnouncedIsNotNamed(t *testing.T) {
	data := noise(1, 3*page)
	for _, sent := range [][]byte{data[:page], data[:page+1], noise(2, len(data)), append(data, 0)} {
		_, err := Public(newMemory(), "s").CutDisk(t.Context(), digestOf(data), int64(len(data)), bytes.NewReader(sent))
		if !apierr.Invalid.Has(err) {
			t.Errorf("%d wrong bytes gave %v", len(sent), err)
		}
	}
}

func TestCollectKeepsTheChunksOfLiveDisksAlone(t *testing.T) {
	store := newMemory()
	space := Public(store, "s")
	sealed := templatesOf(store, "k")
	kept := cutDisk(t, space, noise(1, 2<<20))
	keptSealed := cutDisk(t, sealed, noise(3, 2<<20))
	keptBlob := sealed.SealedBlobKey(writeBlob(t, sealed, noise(4, 100)))
	must(0, space.PutFirstReads(t.Context(), kept, []int64{1, 0}))(t)
	want := slices.Sorted(maps.Keys(store.data))
	cutDisk(t, space, noise(2, 2<<20))
	cutDisk(t, sealed, noise(2, 2<<20))
	writeBlob(t, sealed, noise(5, 100))
	r := &record{trash: map[string]int{}, between: func() error { return nil }}
	r.disks, r.blobs = []string{kept, keptSealed}, []string{keptBlob}
	for range 3 {
		r.clock++
		must(0, Collect(t.Context(), store, "s", r))(t)
	}
	if got := slices.Sorted(maps.Keys(store.data)); !slices.Equal(got, want) {
		t.Errorf("left %q, want %q", got, want)
	}
	if got := space.GetFirstReads(t.Context(), kept); !slices.Equal(got, []int64{1, 0}) {
		t.Errorf("the first reads are %v", got)
	}
}
