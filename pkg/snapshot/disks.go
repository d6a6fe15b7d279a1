package snapshot

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"os"
)

// PutDisk stores a read-only disk whole and as it is, which lets a folder store
// link it. sum is its SHA-256. find is only called if the store lacks it.
func (s *Space) PutDisk(ctx context.Context, sum string, find func() (path string, err error)) error {
	key := s.path(disks, sum)
	return s.ensure(ctx, key, func() error {
		path, err := find()
		if err != nil {
			return err
		}
		return storeFailed(s.store.PutFile(ctx, key, path))
	})
}

// GetDisk copies a disk to a new file, and checks it.
func (s *Space) GetDisk(ctx context.Context, sum, path string) error {
	key := s.path(disks, sum)
	r, err := s.open(ctx, key)
	if err != nil {
		return err
	}
	defer r.Close()
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if err != nil {
		return err
	}
	h := sha256.New()
	_, err = io.Copy(io.MultiWriter(h, file), io.LimitReader(blamed{r}, maxFileBytes))
	if err = errors.Join(err, file.Close()); err == nil && hex.EncodeToString(h.Sum(nil)) != sum {
		return damaged(key, errChecksum)
	}
	return err
}

// blamed tells the store's errors from those of the file being written.
type blamed struct{ io.Reader }

func (b blamed) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if !errors.Is(err, io.EOF) {
		err = storeFailed(err)
	}
	return n, err
}
