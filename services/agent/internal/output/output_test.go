package output

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"io"
	"testing"
	"testing/synctest"

	"go.uber.org/goleak"
	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	goleak.VerifyTestMain(m)
}

// Whatever is written and however little is kept, each reader sees every offset
// once: as the byte that was written there, or in a gap. A lossless one sees no gap.
func TestReadersSeeBytesOrGaps(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		perLog, total := rapid.IntRange(0, 200_000).Draw(t, "perLog"), rapid.IntRange(0, 300_000).Draw(t, "total")
		store := NewStore(perLog, total)
		log, neighbour := store.NewLog(), store.NewLog()
		log.Unblock()
		var written []byte // Each byte's lowest bit is its stream.
		readers := []*Reader{log.Follow(0, true)}
		read := func(i int) {
			from := readers[i].offset
			p, err := readers[i].Next(context.Background())
			if err != nil || p.Next != from+p.Missed+int64(len(p.Data)) || p.Next == from || i == 0 && p.Missed > 0 {
				t.Fatalf("reader %d at %d: missed %d, next %d, %v", i, from, p.Missed, p.Next, err)
			}
			if p.Missed == 0 && (!bytes.Equal(p.Data, written[from:p.Next]) || Stream(p.Data[0]&1) != p.Stream) {
				t.Fatalf("reader %d got the wrong bytes at %d", i, from)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"write": func(t *rapid.T) {
				b := rapid.Byte().Draw(t, "byte")
				data := bytes.Repeat([]byte{b}, rapid.IntRange(1, 100_000).Draw(t, "size"))
				log.Write(Stream(b&1), data)
				written = append(written, data...)
			},
			"neighbour writes": func(*rapid.T) { neighbour.Write(Stdout, make([]byte, 50_000)) },
			"attach": func(t *rapid.T) {
				readers = append(readers, log.Follow(rapid.Int64Range(0, log.End()).Draw(t, "offset"), false))
			},
			"read": func(t *rapid.T) {
				if i := rapid.IntRange(0, len(readers)-1).Draw(t, "reader"); readers[i].offset < log.End() {
					read(i)
				}
			},
		})
		log.Close()
		for i, r := range readers {
			for r.offset < log.End() {
				read(i)
			}
			if _, err := r.Next(context.Background()); !errors.Is(err, io.EOF) {
				t.Fatalf("at the end: %v", err)
			}
			r.Close()
		}
		log.Write(Stdout, []byte{0})
		if store.cost > total || log.cost > perLog || store.cost != log.cost+neighbour.cost {
			t.Fatalf("the store holds %d, of which the log %d and its neighbour %d", store.cost, log.cost, neighbour.cost)
		}
	})
}

func TestOnlyALosslessReaderHoldsTheWriterBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := NewStore(1<<20, 1<<20).NewLog()
		owner := log.Follow(0, true)
		log.Follow(0, false)
		go func() {
			for range 100 {
				log.Write(Stdout, make([]byte, chunkBytes))
			}
		}()
		for _, step := range []struct {
			act  func()
			want int64
		}{
			{func() {}, maxLag},
			{func() { _, _ = owner.Next(t.Context()) }, maxLag + chunkBytes},
			{owner.Close, 100 * chunkBytes},
		} {
			step.act()
			if synctest.Wait(); log.End() != step.want {
				t.Errorf("the writer is at %d, want %d", log.End(), step.want)
			}
		}
	})
}

// Text is the same wherever the bytes are cut, even if a new reader starts there.
func FuzzDecoder(f *testing.F) {
	for cut := range 8 {
		f.Add([]byte("a€😀\xff\xe2\x82"), cut)
	}
	f.Fuzz(func(t *testing.T, data []byte, cut int) {
		cut = min(max(cut, 0), len(data))
		log := NewStore(1<<30, 1<<30).NewLog()
		log.Write(Stdout, data)
		var first, resumed Decoder
		head := first.Decode(data[:cut])
		resumed.Decode(log.Before(Stdout, int64(cut), 3))
		for _, d := range []*Decoder{&first, &resumed} {
			if got, want := head+d.Decode(data[cut:])+d.Flush(), string([]rune(string(data))); got != want {
				t.Fatalf("got %q, want %q", got, want)
			}
		}
	})
}
