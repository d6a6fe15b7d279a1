package machine

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/view"
)

const (
	// viewUser is the view server's place in the host's block of users.
	viewUser = reservedUsers - 1
	// sweepInterval is how soon layers go that something other than a machine has let go of.
	sweepInterval = 2 * time.Second

	// ReserveBytes of the host's disk are left for the writes of the machines that are there.
	ReserveBytes = 1 << 30
)

// StorageDir holds the layers of the host in dir. It outlasts Clear, as saved machines do.
func StorageDir(dir string) string { return dir + "-storage" }

func (h *Host) openStorage() (err error) {
	dir := layer.Dir(StorageDir(h.dir))
	uid := confine.UserBlock(h.dir) + viewUser
	if h.layers, err = layer.Open(dir, uid); err != nil {
		return err
	}
	if h.views, err = view.OpenPool(filepath.Join(string(dir), "views"), dir, uid, h.supply); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	h.stopSweeping = func() {
		stop()
		<-stopped
	}
	go func() {
		defer close(stopped)
		for daemon.Sleep(ctx, sweepInterval) {
			h.layers.Sweep()
			h.held.Store(h.layers.SizeOf(h.Pins()...).Total())
		}
	}()
	return nil
}

// Layers is the store of the host's disks and memories.
func (h *Host) Layers() *layer.Store { return h.layers }

// Pins lists the pins of all machines, whether in pools or in use, and of the disks that are kept.
func (h *Host) Pins() (pins []string) {
	h.mu.Lock()
	names := slices.AppendSeq(slices.Collect(maps.Keys(h.machines)), maps.Keys(h.disks))
	h.mu.Unlock()
	for _, name := range names {
		pins = append(pins, layer.PinsIn(filepath.Join(h.dir, name))...)
	}
	return pins
}

// HeldBytes is what the layers of all machines take of the host's disk. It is counted anew every few seconds.
func (h *Host) HeldBytes() int64 { return h.held.Load() }

// FreeBytes is the room on the host's disk beyond the reserve. It is negative once that is being used.
func (h *Host) FreeBytes() int64 {
	var st unix.Statfs_t
	_ = unix.Statfs(h.dir, &st) // Then there is none.
	return int64(st.Bavail)*st.Bsize - ReserveBytes
}

// detach takes away the views of a machine, which may be one that only has a folder.
func (h *Host) detach(name string) error {
	server, err := os.ReadFile(filepath.Join(h.dir, name, serverFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if s := h.views.Find(string(server)); s != nil {
		return s.Detach(name)
	}
	return nil
}
