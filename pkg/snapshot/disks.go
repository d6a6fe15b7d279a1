package snapshot

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"os"
	"sync/atomic"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/sparse"
)

// The names that an origin's manifest has for a template's disks.
const (
	RootDisk  = "root"
	LayerDisk = "layer"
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

// WriteDisk stores size bytes under their SHA-256, and nothing if r has any others. It
// reads them even if the store has the disk, so that only who has it can claim to.
func (s *Space) WriteDisk(ctx context.Context, sum string, size int64, r io.Reader) error {
	return s.writeChecked(ctx, s.path(disks, sum), sum, size, r, func(r io.Reader) (io.Reader, error) { return r, nil })
}

// writeChecked stores what encode makes of r, and nothing unless r has size bytes with the SHA-256 sum.
func (s *Space) writeChecked(
	ctx context.Context, key, sum string, size int64, r io.Reader, encode func(io.Reader) (io.Reader, error),
) error {
	store, ok := s.store.(objects.Streamer)
	if !ok {
		return errors.ErrUnsupported
	}
	checked := &verifier{r: r, hash: sha256.New(), sum: sum, left: size}
	encoded, err := encode(checked)
	if err != nil {
		return err
	}
	err = store.PutStream(ctx, key, encoded)
	if failure := checked.failure.Load(); failure != nil {
		return *failure
	}
	return storeFailed(err)
}

// verifier ends with an error unless it has read exactly what was announced.
type verifier struct {
	r       io.Reader
	hash    hash.Hash
	sum     string
	left    int64
	failure atomic.Pointer[error]
}

func (v *verifier) Read(p []byte) (int, error) {
	// io.ReadFull drops an error that comes with the last byte that it wanted.
	if failure := v.failure.Load(); failure != nil {
		return 0, *failure
	}
	n, err := v.r.Read(p)
	v.hash.Write(p[:n])
	if v.left -= int64(n); v.left < 0 || errors.Is(err, io.EOF) && (v.left > 0 || hex.EncodeToString(v.hash.Sum(nil)) != v.sum) {
		err = apierr.Invalid.New("the bytes do not have the size and the SHA-256 that were given; send them again")
	}
	if err != nil && !errors.Is(err, io.EOF) {
		v.failure.Store(&err)
	}
	return n, err
}

// HasDisk looks for a disk that is stored whole, or cut. It does not count one in the trash.
func (s *Space) HasDisk(ctx context.Context, name string) (bool, error) {
	for _, kind := range []string{disks, manifests} {
		if has, err := s.HasKey(ctx, s.path(kind, name)); has || err != nil {
			return has, err
		}
	}
	return false, nil
}

// OpenDisk leaves the checking to its caller.
func (s *Space) OpenDisk(ctx context.Context, sum string) (io.ReadCloser, error) {
	return s.open(ctx, s.path(disks, sum))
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
	_, err = io.Copy(io.MultiWriter(h, sparse.WriteBehind(file)), io.LimitReader(blamed{r}, maxFileBytes))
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
