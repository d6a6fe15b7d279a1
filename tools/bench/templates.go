package main

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/klauspost/compress/gzip"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/mocknet"
)

// templates builds images of three sizes from a registry. The smallest is all boot.
func (b *bench) templates(ctx context.Context) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", mocknet.Shared+":0")
	if err != nil {
		return err
	}
	defer listener.Close()
	go func() { _ = http.Serve(listener, registry.New(registry.Logger(log.New(io.Discard, "", 0)))) }()
	if err := b.stack.FillPool(ctx, 0); err != nil {
		return err
	}
	sizes, layers := []int64{1, 100, 500}, map[int64]string{}
	for _, mb := range sizes {
		layers[mb] = filepath.Join(b.dir, fmt.Sprint(mb, ".tar.gz"))
		if err := pushImage(layers[mb], fmt.Sprint(listener.Addr(), "/mb", mb), mb*1e6); err != nil {
			return err
		}
	}
	builds, peaks := map[int64][]float64{}, map[int64][]float64{}
	var unpacks, rebuilds []float64
	for round := range 5 {
		for _, mb := range sizes {
			// Another size of disk makes another version, which must be booted.
			req := &airlockv1.CreateBuildRequest{Name: fmt.Sprint("mb", mb), NoCache: true, DiskMib: new(int32(1024 + round)),
				Source: &airlockv1.CreateBuildRequest_Image_{Image: &airlockv1.CreateBuildRequest_Image{Reference: fmt.Sprint(listener.Addr(), "/mb", mb)}}}
			_, err1 := b.peakOf("builder")
			took, err2 := b.build(ctx, req)
			peak, err3 := b.peakOf("builder")
			req.NoCache = false
			again, err4 := b.build(ctx, req)
			if err := errors.Join(err1, err2, err3, err4); err != nil {
				return err
			}
			builds[mb], peaks[mb], rebuilds = append(builds[mb], took), append(peaks[mb], peak), append(rebuilds, again)
		}
		took, err := unpack(ctx, layers[500], b.dir)
		if unpacks = append(unpacks, took); err != nil {
			return err
		}
	}
	boot := b.report.add("build of a 1 MB image: one boot", "ms", builds[1])
	large := b.report.add("build of a 500 MB image", "ms", builds[500])
	b.report.atMost("converting 500 MB, less one boot / tar", (large-boot)/b.report.add("tar -xzf of that image", "ms", unpacks), 2)
	b.report.atMost("rebuild with no change / one boot", b.report.add("rebuild with no change", "ms", rebuilds)/boot, 0.1)
	b.report.atMost("builder's peak memory, 500 MB / 100 MB",
		b.report.add("builder's peak memory, 500 MB image", "MiB", peaks[500])/b.report.add("builder's peak memory, 100 MB image", "MiB", peaks[100]), 1.25)
	return b.createsBySize(ctx)
}

func (b *bench) createsBySize(ctx context.Context) error {
	creates := map[string][]float64{}
	for range b.samples {
		for _, template := range []string{"mb1", "mb500"} {
			start := time.Now()
			sb, err := b.stack.Client.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{Template: template})
			if err != nil {
				return err
			}
			creates[template] = append(creates[template], millisSince(start))
			if err := b.remove(ctx, sb); err != nil {
				return err
			}
		}
	}
	b.report.atMost("create from a cached template, 500 MB / 1 MB",
		b.report.add("create from a 500 MB template, no pool", "ms", creates["mb500"])/b.report.add("create from a 1 MB template, no pool", "ms", creates["mb1"]), 1.1)
	return nil
}

func (b *bench) build(ctx context.Context, req *airlockv1.CreateBuildRequest) (float64, error) {
	unix.Sync()
	start := time.Now()
	build, err := b.stack.Client.CreateBuild(ctx, req)
	if err != nil {
		return 0, err
	}
	for _, err := range b.stack.Client.BuildLog(ctx, build.Id, true) {
		if err != nil {
			return 0, err
		}
	}
	if build, err = b.stack.Client.GetBuild(ctx, &airlockv1.GetBuildRequest{Id: build.Id}); err == nil && build.State != airlockv1.Build_SUCCEEDED {
		err = fmt.Errorf("the build failed: %v", build.Failure)
	}
	return build.GetEndTime().AsTime().Sub(start).Seconds() * 1000, err
}

// unpack does not wait for the disk, which a build does.
func unpack(ctx context.Context, layer, parent string) (float64, error) {
	dir, err := os.MkdirTemp(parent, "")
	if err != nil {
		return 0, err
	}
	unix.Sync()
	start := time.Now()
	err = exec.CommandContext(ctx, "tar", "-xzf", layer, "-C", dir).Run()
	return millisSince(start), cmp.Or(err, os.RemoveAll(dir))
}

// pushImage makes an image of the host's own programs and libraries.
func pushImage(file, reference string, bytes int64) error {
	f, err := os.Create(file)
	if err != nil {
		return err
	}
	defer f.Close()
	zipped := gzip.NewWriter(f)
	archive := tar.NewWriter(zipped)
	err = filepath.WalkDir("/usr", func(path string, d fs.DirEntry, err error) error {
		if bytes <= 0 {
			return fs.SkipAll
		}
		if err != nil || !d.Type().IsRegular() {
			return err
		}
		data, err := os.ReadFile(path)
		data = data[:min(bytes, int64(len(data)))]
		bytes -= int64(len(data))
		err = cmp.Or(err, archive.WriteHeader(&tar.Header{Name: strings.TrimPrefix(path, "/"), Mode: 0o644, Size: int64(len(data))}))
		_, written := archive.Write(data)
		return cmp.Or(err, written)
	})
	if bytes > 0 {
		err = cmp.Or(err, errors.New("/usr holds too little"))
	}
	if err := errors.Join(err, archive.Close(), zipped.Close()); err != nil {
		return err
	}
	layer, err1 := tarball.LayerFromFile(file)
	ref, err2 := name.ParseReference(reference)
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	image, err := mutate.AppendLayers(empty.Image, layer)
	if err != nil {
		return err
	}
	return remote.Write(ref, image)
}
