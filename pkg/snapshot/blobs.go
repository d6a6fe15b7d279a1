package snapshot

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"io"

	"github.com/minio/sio"
)

// blobFormat is the first byte of a sealed blob.
const blobFormat = 1

// SealedBlobKey is where the store has the upload or cached step with a SHA-256. It is empty in the public space.
func (s *Space) SealedBlobKey(sum string) string {
	if s.sealing == nil {
		return ""
	}
	return s.path(disks, hex.EncodeToString(s.ChunkID([]byte("blob "+sum))))
}

// HasKey looks for the object at exactly this key of the store, such as SealedBlobKey gives. Any space can ask.
func (s *Space) HasKey(ctx context.Context, key string) (bool, error) {
	has, err := s.store.Has(ctx, key)
	return has, storeFailed(err)
}

// blobCipher has a key for each blob, so that none can be passed off as another.
func (s *Space) blobCipher(sum string) sio.Config {
	return sio.Config{
		MinVersion:   sio.Version20,
		CipherSuites: []byte{sio.AES_256_GCM},
		Key:          derive(s.sealing, "blob "+sum),
	}
}

// WriteBlob is WriteDisk for what no worker reads, and so can be encrypted whole.
func (s *Space) WriteBlob(ctx context.Context, sum string, size int64, r io.Reader) error {
	if s.sealing == nil {
		return s.WriteDisk(ctx, sum, size, r)
	}
	return s.writeChecked(ctx, s.SealedBlobKey(sum), sum, size, r, func(plain io.Reader) (io.Reader, error) {
		// The byte in front keeps an empty blob from being an empty stream, which nothing would authenticate.
		sealed, err := sio.EncryptReader(io.MultiReader(bytes.NewReader([]byte{blobFormat}), plain), s.blobCipher(sum))
		return io.MultiReader(bytes.NewReader([]byte{blobFormat}), sealed), err
	})
}

// OpenBlob gives a reader that fails at the first damage.
func (s *Space) OpenBlob(ctx context.Context, sum string) (io.ReadCloser, error) {
	if s.sealing == nil {
		return s.OpenDisk(ctx, sum)
	}
	key := s.SealedBlobKey(sum)
	sealed, err := s.open(ctx, key)
	if err != nil {
		return nil, err
	}
	plain, err := sio.DecryptReader(blamed{sealed}, s.blobCipher(sum))
	blob := sealedBlob{plain: plain, Closer: sealed, key: key}
	if err == nil {
		err = readFormat(blamed{sealed}, key)
	}
	if err == nil {
		err = readFormat(blob, key)
	}
	if err != nil {
		sealed.Close()
		return nil, err
	}
	return blob, nil
}

func readFormat(r io.Reader, key string) error {
	var format [1]byte
	_, err := io.ReadFull(r, format[:])
	if errors.Is(err, io.EOF) || err == nil && format[0] != blobFormat {
		return damaged(key, errors.New("it does not start with its format"))
	}
	return err
}

// sealedBlob names the object in an error of its cipher.
type sealedBlob struct {
	plain io.Reader
	io.Closer
	key string
}

func (b sealedBlob) Read(p []byte) (int, error) {
	n, err := b.plain.Read(p)
	if _, ofCipher := errors.AsType[sio.Error](err); ofCipher {
		return n, damaged(b.key, err)
	}
	return n, err
}
