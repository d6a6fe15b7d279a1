package origin

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/airlock/airlock/pkg/snapshot"
)

const (
	disksDir = "disks"
	// spareFor keeps a disk for a build's next boot, or a second try.
	spareFor = time.Minute
)

// disks are the read-only disks that have been fetched. Whatever needs one has a
// hard link to it, so its link count says whether it is in use.
type disks struct {
	dir string
	// own are those that this host has built, by SHA-256.
	own map[string]string

	mu       sync.Mutex
	fetching map[string]chan struct{}
}

// link puts a disk at path. It is fetched once, however many ask.
func (d *disks) link(ctx context.Context, public *snapshot.Space, sum, path string) error {
	if own := d.own[sum]; own != "" {
		return os.Symlink(own, path)
	}
	kept := filepath.Join(d.dir, sum)
	for {
		d.mu.Lock()
		err, done := os.Link(kept, path), d.fetching[sum]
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
			return fetchDisk(ctx, public, sum, path, kept)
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

// fetchDisk shares a disk only once it is whole and durable.
func fetchDisk(ctx context.Context, public *snapshot.Space, sum, path, kept string) error {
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
	for _, e := range entries {
		info, err := e.Info()
		if err != nil {
			continue
		}
		if st := info.Sys().(*syscall.Stat_t); st.Nlink > 1 || time.Since(time.Unix(st.Ctim.Unix())) < unusedFor {
			bytes += info.Size()
		} else {
			os.Remove(filepath.Join(d.dir, e.Name()))
		}
	}
	return bytes
}
