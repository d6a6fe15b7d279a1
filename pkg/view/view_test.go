package view

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/snapshot"
)

const (
	testSize   = 4 << 20
	serverUser = 0x7fff_0001
	vmUser     = 0x7fff_0002
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return v
	}
}

// host has a real server, and plays the worker.
type host struct {
	t      *testing.T
	dir    string
	layers *layer.Store
	server *Server
	wants  chan *layerv1.Want
}

func newHost(t *testing.T, dir string) *host {
	h := &host{t: t, dir: dir, wants: make(chan *layerv1.Want, 1024)}
	h.layers = must(layer.Open(layer.Dir(filepath.Join(dir, "state")), serverUser))(t)
	pool := must(OpenPool(filepath.Join(dir, "views"), h.layers.Dir(), serverUser, func(want *layerv1.Want) bool {
		h.wants <- want
		return false
	}))(t)
	t.Cleanup(func() { check(t, pool.Clear()) })
	h.server = must(pool.Own())(t)
	return h
}

func (h *host) pin(name string) string { return filepath.Join(h.dir, name+layer.PinSuffix) }

// attach gives a machine a new top over below, and opens its view.
func (h *host) attach(machine, below string, shared ...string) *os.File {
	check(h.t, h.layers.Cover(h.pin(machine), below, testSize))
	req := &layerv1.AttachRequest{Machine: machine, Uid: vmUser, Top: must(layer.ID(h.pin(machine)))(h.t), Shared: shared}
	check(h.t, h.server.Attach(h.t.Context(), req))
	return h.open(machine, os.O_RDWR)
}

func (h *host) open(view string, flag int) *os.File {
	f := must(os.OpenFile(h.server.Path(view), flag, 0))(h.t)
	h.t.Cleanup(func() { f.Close() })
	return f
}

func contents(t *testing.T, r io.ReaderAt) []byte {
	return must(io.ReadAll(io.NewSectionReader(r, 0, testSize)))(t)
}

func TestASealedLayerIsSharedAndNeverChanges(t *testing.T) {
	h := newHost(t, t.TempDir())
	disk := h.attach("parent", "")
	want := make([]byte, testSize)
	copy(want[4090:], "before the seal")
	must(disk.WriteAt([]byte("before the seal"), 4090))(t)
	check(t, os.Link(h.pin("parent"), h.pin("sealed")))
	h.attach("parent", h.pin("sealed"))
	must(disk.WriteAt([]byte("after"), 4090))(t)

	id := must(layer.ID(h.pin("sealed")))(t)
	child := h.attach("child", h.pin("sealed"), id)
	shared := h.open(id, os.O_RDWR)
	if !bytes.Equal(contents(t, child), want) || !bytes.Equal(contents(t, shared), want) {
		t.Error("a write after the seal shows below it")
	}
	if _, err := shared.WriteAt([]byte{1}, 0); !errors.Is(err, unix.EROFS) {
		t.Errorf("root's write to a shared view gave %v", err)
	}
	if _, err := child.WriteAt([]byte{1}, testSize); !errors.Is(err, unix.EINVAL) {
		t.Errorf("a write past the end gave %v", err)
	}
	if child.Truncate(2*testSize) == nil {
		t.Error("a view was made larger")
	}
	check(t, unix.Fallocate(int(child.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, 8192))
	if !bytes.Equal(contents(t, child), make([]byte, testSize)) || !bytes.Contains(contents(t, disk), []byte("aftere the seal")) {
		t.Error("a discard did not take, or took from another view")
	}
}

func TestAReadThatIsGivenUpFailsAndGivesNoBytes(t *testing.T) {
	h := newHost(t, t.TempDir())
	nowhere := snapshot.Public(nil, "").Describe(bytes.Repeat([]byte{1}, testSize))
	check(t, h.layers.FromChunks(h.pin("lazy"), &layerv1.Part{KeyId: "key", File: nowhere}))
	disk := h.attach("machine", h.pin("lazy"))
	read := make(chan error)
	go func() {
		_, err := disk.ReadAt(make([]byte, 4096), 0)
		read <- err
	}()
	if want := <-h.wants; want.Machine != "machine" || !bytes.Equal(want.ChunkId, nowhere.Chunks[0].Id) {
		t.Errorf("the server wants %v", want)
	}
	check(t, h.server.Detach("machine"))
	if err := <-read; !errors.Is(err, unix.EIO) {
		t.Errorf("the read gave %v", err)
	}
}

func TestAWriteWaitsForRoomOnTheHost(t *testing.T) {
	dir := t.TempDir()
	check(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=8m"))
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	h := newHost(t, dir)
	disk := h.attach("machine", "")
	ballast := filepath.Join(dir, "ballast")
	check(t, os.WriteFile(ballast, make([]byte, 7<<20), 0o600))
	data := bytes.Repeat([]byte("data"), testSize/4)
	written := make(chan error)
	go func() {
		_, err := disk.WriteAt(data, 0)
		written <- err
	}()
	select {
	case want := <-h.wants:
		if want.ChunkId != nil {
			t.Errorf("the server wants %v", want)
		}
	case err := <-written:
		t.Fatalf("on a full disk the write gave %v", err)
	}
	check(t, os.Remove(ballast))
	check(t, <-written)
	if !bytes.Equal(contents(t, disk), data) {
		t.Error("it came back changed")
	}
}
