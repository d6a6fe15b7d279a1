package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/pkg/view"
)

const (
	viewBytes = 1 << 30
	// randomOps is how many reads or writes of 4 KiB make one sample.
	randomOps = 20_000
)

// views reads and writes from the host, since emulation hides what I/O costs.
func (b *bench) views(ctx context.Context) (err error) {
	dir := filepath.Join(b.dir, "views")
	const user = 0x7fff_0001
	layers, err := layer.Open(layer.Dir(dir+"/state"), user)
	if err != nil {
		return err
	}
	pool, err := view.OpenPool(dir+"/servers", layers.Dir(), user, func(*layerv1.Want) bool { return false })
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, pool.Clear(), os.RemoveAll(dir)) }()
	server, err := pool.Own()
	if err != nil {
		return err
	}
	fill := func(f *os.File) ([]sparse.Extent, error) {
		_, err := io.CopyN(f, rand.NewChaCha8([32]byte{}), viewBytes)
		return []sparse.Extent{{Length: viewBytes}}, err
	}
	plain, err := os.Create(dir + "/plain")
	if err != nil {
		return err
	}
	defer plain.Close()
	if _, err := fill(plain); err != nil {
		return err
	}
	for _, name := range []string{"top", "chunks"} {
		if err := layers.Write(dir+"/"+name, "", viewBytes, fill); err != nil {
			return err
		}
	}
	if err := layers.Merge(ctx, dir+"/chunks", snapshot.Public(nil, "")); err != nil {
		return err
	}
	if err := layers.Cover(dir+"/chunks", dir+"/chunks", 0); err != nil {
		return err
	}
	files := map[string]*os.File{"plain file": plain}
	for _, name := range []string{"top", "chunks"} {
		top, err := layer.ID(dir + "/" + name)
		if err != nil {
			return err
		}
		if err := server.Attach(ctx, &layerv1.AttachRequest{Machine: name, Uid: user + 1, Top: top}); err != nil {
			return err
		}
		if files["view of "+name], err = os.OpenFile(server.Path(name), os.O_RDWR, 0); err != nil {
			return err
		}
		defer files["view of "+name].Close()
	}
	for _, p := range patterns() {
		for _, name := range slices.Sorted(maps.Keys(files)) {
			// A write over chunks goes to the top, like any other.
			if p.write && name == "view of chunks" {
				continue
			}
			if err := b.timePattern(p, name, files[name], dir); err != nil {
				return err
			}
		}
	}
	return nil
}

// pattern is one way of using a file.
type pattern struct{ write, random, cached bool }

func patterns() (all []pattern) {
	for _, write := range []bool{false, true} {
		for _, random := range []bool{true, false} {
			all = append(all, pattern{write, random, true}, pattern{write, random, false})
		}
	}
	return all
}

func (p pattern) String() string {
	return map[bool]string{true: "4 KiB random ", false: "1 MiB sequential "}[p.random] +
		map[bool]string{true: "write, ", false: "read, "}[p.write] +
		map[bool]string{true: "cached", false: "not cached"}[p.cached]
}

func (b *bench) timePattern(p pattern, name string, f *os.File, dir string) error {
	var samples []float64
	for range 3 {
		unix.Sync()
		var err error
		if p.cached {
			_, err = pattern{}.run(f)
		} else {
			err = evict(dir)
		}
		if err != nil {
			return err
		}
		took, err := p.run(f)
		if err != nil {
			return err
		}
		if p.random {
			samples = append(samples, took.Seconds()*1e6/randomOps)
		} else {
			samples = append(samples, viewBytes/mib/took.Seconds())
		}
	}
	b.report.add(fmt.Sprint(p, ", ", name), map[bool]string{true: "µs", false: "MiB/s"}[p.random], samples)
	return nil
}

// run counts the time to the host's disk for writes that are not to be cached.
func (p pattern) run(f *os.File) (time.Duration, error) {
	size, count := int64(mib), int64(viewBytes/mib)
	if p.random {
		size, count = sparse.PageSize, randomOps
	}
	transfer := f.ReadAt
	if p.write {
		transfer = f.WriteAt
	}
	buf := make([]byte, size)
	start := time.Now()
	for i := range count {
		if p.random {
			i = rand.Int64N(viewBytes / size)
		}
		if _, err := transfer(buf, i*size); err != nil {
			return 0, err
		}
	}
	if p.write && !p.cached {
		unix.Sync()
	}
	return time.Since(start), nil
}

// evict takes the files under dir out of the host's page cache.
func evict(dir string) error {
	return filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err != nil || !d.Type().IsRegular() {
			return err
		}
		f, err := os.Open(path)
		if err != nil {
			return err
		}
		defer f.Close()
		return unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED)
	})
}
