// Package snapshot is the format in which snapshots and origins lie in the object
// store: manifests over chunks, each named by its content. docs/snapshot-format.md
// describes it.
package snapshot

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc/status"

	"github.com/klauspost/compress/zstd"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/objects"
)

const (
	// ManifestFormat is the first byte of a new manifest. Format 1 had one chunk to a window, and no shift.
	ManifestFormat = 2
	// chunkFormat is the first byte of every chunk and hint.
	chunkFormat = 1
)

// The kinds of object in a space.
const (
	manifests = "manifests"
	chunks    = "chunks"
	disks     = "disks"
	hints     = "hints"
)

// PublicKeyID stands for the key of the public space, which has none.
const PublicKeyID = "public"

const trashName = "trash"

// Space is the objects under one key, or the public ones, which need none.
type Space struct {
	store          objects.Store
	storeID, keyID string
	// All are nil in the public space.
	naming, sealing, templateKey []byte
}

// Public is the space of "base", and of the manifests of all origins and templates' disks.
func Public(store objects.Store, storeID string) *Space {
	return &Space{store: store, storeID: storeID, keyID: PublicKeyID}
}

// Private is a tenant's space.
func Private(store objects.Store, storeID, keyID string, key []byte) *Space {
	s := &Space{store: store, storeID: storeID, keyID: keyID, naming: derive(key, "naming"), sealing: derive(key, "sealing")}
	_, s.templateKey = TemplateKey(keyID, key)
	return s
}

// templatesPrefix starts the id of a key that TemplateKey gives.
const templatesPrefix = "templates-"

// TemplateKey gives the key of a tenant's templates and uploads, from which its own cannot be found.
func TemplateKey(keyID string, key []byte) (string, []byte) {
	return templatesPrefix + keyID, derive(key, "templates")
}

// IsTemplateKey reports whether TemplateKey gave an id.
func IsTemplateKey(keyID string) bool { return strings.HasPrefix(keyID, templatesPrefix) }

// Under is the space of a key, if this one leads to it: the public one, or its templates'. Otherwise it is this one.
func (s *Space) Under(keyID string) *Space {
	switch keyID {
	case PublicKeyID:
		return s.Public()
	case templatesPrefix + s.keyID:
		return Private(s.store, s.storeID, keyID, s.templateKey)
	}
	return s
}

func derive(key []byte, purpose string) []byte {
	derived, _ := hkdf.Expand(sha256.New, key, purpose, 32) // The length is allowed.
	return derived
}

// Public is the public space of the same store.
func (s *Space) Public() *Space { return Public(s.store, s.storeID) }

// KeyID names the space's key.
func (s *Space) KeyID() string { return s.keyID }

func (s *Space) path(kind, name string) string {
	return strings.Join([]string{s.storeID, s.keyID, kind, name}, "/")
}

// IsObjectKey reports whether a key is one that a snapshot or an origin in a store could have.
func IsObjectKey(storeID, key string) bool {
	parts := strings.Split(key, "/")
	return len(parts) == 4 && parts[0] == storeID && keyIDForm.MatchString(parts[1]) && parts[1] != trashName &&
		slices.Contains([]string{manifests, chunks, disks, hints}, parts[2]) && IsDigest(parts[3])
}

var keyIDForm = regexp.MustCompile(`^[a-z0-9-]{1,64}$`)

func trashed(key string) string { return strings.Replace(key, "/", "/"+trashName+"/", 1) }

// aead has a key for each chunk, so that no key ever meets many nonces.
func (s *Space) aead(id []byte) cipher.AEAD {
	block, _ := aes.NewCipher(derive(s.sealing, string(id))) // The size is right.
	gcm, _ := cipher.NewGCMWithRandomNonce(block)
	return gcm
}

// With these options neither constructor can fail.
var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(WindowBytes), zstd.WithEncoderCRC(false))
		return e
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(WindowBytes))
		return d
	})
)

func (s *Space) seal(id, data []byte) []byte {
	if s.sealing == nil {
		return encoder().EncodeAll(data, []byte{chunkFormat})
	}
	return s.aead(id).Seal([]byte{chunkFormat}, nil, encoder().EncodeAll(data, nil), nil)
}

func (s *Space) unseal(id, object []byte) (data []byte, err error) {
	if len(object) == 0 || object[0] != chunkFormat {
		return nil, errors.New("it does not start with its format")
	}
	if data = object[1:]; s.sealing != nil {
		if data, err = s.aead(id).Open(nil, nil, data, nil); err != nil {
			return nil, errors.New("it fails its authentication")
		}
	}
	if data, err = decoder().DecodeAll(data, nil); err == nil && !hmac.Equal(s.ChunkID(data), id) {
		err = errChecksum
	}
	return data, err
}

var errChecksum = errors.New("its checksum is wrong")

func damaged(key string, why error) error {
	return apierr.Damaged.New("the object %s in the store is damaged: %v; put it back from a backup", key, why)
}

func storeFailed(err error) error {
	if err == nil {
		return nil
	}
	return apierr.StoreFailed.New("the object store failed: %v", err)
}

// open looks in the trash too, and then again in case the object has just left it.
func (s *Space) open(ctx context.Context, key string) (io.ReadCloser, error) {
	for _, at := range []string{key, trashed(key), key} {
		if r, err := s.store.Open(ctx, at); !errors.Is(err, fs.ErrNotExist) {
			return r, storeFailed(err)
		}
	}
	return nil, absent{apierr.Damaged.New("the object %s is missing from the store; put it back from a backup", key)}
}

// absent is an error that also counts as fs.ErrNotExist.
type absent struct{ error }

func (a absent) GRPCStatus() *status.Status { return status.Convert(a.error) }
func (a absent) Is(target error) bool       { return target == fs.ErrNotExist }

func (s *Space) read(ctx context.Context, key string, limit int64) ([]byte, error) {
	r, err := s.open(ctx, key)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	data, err := io.ReadAll(io.LimitReader(r, limit+1))
	if int64(len(data)) > limit {
		return nil, damaged(key, fmt.Errorf("it is over %d bytes", limit))
	}
	return data, storeFailed(err)
}

// ensure calls put unless the store has the object. One in the trash does not count.
func (s *Space) ensure(ctx context.Context, key string, put func() error) error {
	if has, err := s.store.Has(ctx, key); has || err != nil {
		return storeFailed(err)
	}
	return put()
}
