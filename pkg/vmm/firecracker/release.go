package firecracker

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"time"

	"github.com/airlock/airlock/pkg/atomicfile"
)

// Release is an archive of Firecracker's programs.
type Release struct{ Version, URL, SHA256 string }

// Pinned is the release that set-up installs.
var Pinned = Release{
	Version: "v1.16.1",
	URL:     "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz",
	SHA256:  "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
}

const maxArchiveBytes = 128 << 20

// Install downloads the release, verifies it, and makes dir a folder for New.
func (r Release) Install(ctx context.Context, dir string) error {
	archive, err := r.download(ctx)
	if err != nil {
		return fmt.Errorf("download %s: %w", r.URL, err)
	}
	if sum := fmt.Sprintf("%x", sha256.Sum256(archive)); sum != r.SHA256 {
		return fmt.Errorf("%s has the SHA-256 %s, not the pinned %s", r.URL, sum, r.SHA256)
	}
	return atomicfile.MakeDir(dir, func(dir string) error { return r.unpack(archive, dir) })
}

func (r Release) download(ctx context.Context) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.URL, nil)
	if err != nil {
		return nil, err
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, errors.New(resp.Status)
	}
	return io.ReadAll(io.LimitReader(resp.Body, maxArchiveBytes))
}

func (r Release) unpack(archive []byte, dir string) error {
	unzipped, err := gzip.NewReader(bytes.NewReader(archive))
	if err != nil {
		return err
	}
	suffix := "-" + r.Version + "-x86_64"
	wanted := map[string]string{"firecracker" + suffix: "firecracker", "jailer" + suffix: "jailer"}
	for files := tar.NewReader(unzipped); len(wanted) > 0; {
		header, err := files.Next()
		if err != nil {
			return fmt.Errorf("the archive lacks firecracker or jailer: %w", err)
		}
		name, ok := wanted[path.Base(header.Name)]
		if !ok {
			continue
		}
		delete(wanted, path.Base(header.Name))
		program, err := io.ReadAll(files)
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, name), program, 0o755); err != nil {
			return err
		}
	}
	return nil
}
