package origin

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/snapshot"
)

const (
	disksDir = "disks"
	// spareFor keeps a disk for a build's next boot, or a second try.
	spareFor = time.Minute
)

// disks are the read-only disks from the object store: pins, or files for those that are stored whole. Whatever needs one has a
// hard link to it, so its link count says whether it is in use.
type disks struct {
	dir    string
	layers *layer.Store
	// own are those that this host has built, by SHA-256.
	own map[string]string

	mu       sync.Mutex
	fetching map[string]chan struct{}
}

// link puts a disk at path, or its pin beside that. It is fetched once, however many ask.
func (d *disks) link(ctx context.Context, public *snapshot.Space, sum, path string) error {
	if own := d.own[sum]; own != "" {
		return os.Symlink(own, path)
	}
	kept := filepath.Join(d.dir, sum)
	for {
		d.mu.Lock()
		err, done := os.Link(kept+layer.PinSuffix, path+layer.PinSuffix), d.fetching[sum]
		if errors.Is(err, fs.ErrNotExist) {
			err = os.Link(kept, path)
		}
		mine := errors.Is(err, fs.ErrNotExist) && done == nil
		if mine {
			done = make(chan struct{})
			d.fetching[sum] = done
		}
		d.mu.Unlock()
		if mine {
			defer func() {
				d.mu.Lock()
				defer d.mu.Unlock()
				delete(d.fetching, sum)
				close(done)
			}()
			return d.fetch(ctx, public, sum, path, kept)
		}
		if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		select {
		case <-done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// fetch gets only the manifest of a disk that is cut into chunks.
func (d *disks) fetch(ctx context.Context, public *snapshot.Space, name, path, kept string) error {
	firstReads := make(chan []int64, 1)
	go func() { firstReads <- public.GetFirstReads(ctx, name) }()
	m, err := public.GetCutDisk(ctx, name)
	if err != nil {
		return err
	}
	if m == nil {
		return fetchWhole(ctx, public, name, path, kept)
	}
	m.Files[snapshot.DiskFile].FirstReads = <-firstReads
	if err := d.layers.FromChunks(path+layer.PinSuffix, partOf(m, snapshot.DiskFile)); err != nil {
		return err
	}
	return os.Link(path+layer.PinSuffix, kept+layer.PinSuffix)
}

func partOf(m *snapshot.Manifest, file string) *layerv1.Part {
	return &layerv1.Part{KeyId: m.ChunkKeyID(), File: m.Files[file]}
}

// fetchWhole shares a disk only once it is whole and durable.
func fetchWhole(ctx context.Context, public *snapshot.Space, sum, path, kept string) error {
	if err := public.GetDisk(ctx, sum, path); err != nil {
		return err
	}
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	if err := errors.Join(f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Link(path, kept)
}

// sweep removes those that nothing has linked to for a time, and sums up the rest.
func (d *disks) sweep(unusedFor time.Duration) (bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	entries, _ := os.ReadDir(d.dir) // The next sweep tries again.
	var pins []string
	for _, e := range entries {
		info, err := e.Info()
		if err != nil {
			continue
		}
		path, st := filepath.Join(d.dir, e.Name()), info.Sys().(*syscall.Stat_t)
		users := int(st.Nlink) - 1
		isPin := strings.HasSuffix(path, layer.PinSuffix)
		if isPin {
			users-- // The layer has a link of its own.
		}
		switch {
		case users <= 0 && time.Since(time.Unix(st.Ctim.Unix())) >= unusedFor:
			os.Remove(path)
		case isPin:
			pins = append(pins, path)
		default:
			bytes += info.Size()
		}
	}
	return bytes + d.layers.SizeOf(pins...).Total()
}
