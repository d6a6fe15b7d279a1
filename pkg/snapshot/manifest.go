package snapshot

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"math/bits"
	"os"
	"regexp"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
)

const (
	// Both are above what the largest sandbox needs.
	maxManifestBytes = 128 << 20
	maxFileBytes     = 2 << 40
	maxFiles         = 16
	// MaxFirstReads bounds the windows that a restore fetches ahead.
	MaxFirstReads = 512
)

// The large files of a manifest. That of a template's disk has only the second.
const (
	MemoryFile = "memory"
	DiskFile   = "disk"
)

var (
	digestForm = regexp.MustCompile(`^[0-9a-f]{64}$`)
	nameForm   = regexp.MustCompile(`^[a-z]{1,32}$`)
)

// IsDigest reports whether text could name a manifest, and so is safe in a path.
func IsDigest(text string) bool { return digestForm.MatchString(text) }

// Manifest is a manifest with the bytes that its name comes from.
type Manifest struct {
	*snapshotv1.Manifest
	Digest string
	Bytes  []byte
}

// ChunkKeyID names the space of its chunks.
func (m *Manifest) ChunkKeyID() string { return cmp.Or(m.KeyId, PublicKeyID) }

// NewManifest encodes a manifest, which must not change afterwards.
func NewManifest(m *snapshotv1.Manifest) (*Manifest, error) {
	data, err := proto.MarshalOptions{Deterministic: true}.MarshalAppend([]byte{ManifestFormat}, m)
	if err != nil {
		return nil, err
	}
	return parseManifest(data)
}

// ReadManifest reads a file with a manifest's Bytes.
func ReadManifest(path string) (*Manifest, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return parseManifest(data)
}

func digestOf(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

// parseManifest lets through nothing that could lead outside a file or a folder.
func parseManifest(data []byte) (*Manifest, error) {
	if len(data) == 0 || data[0] < 1 || data[0] > ManifestFormat {
		return nil, apierr.Incompatible.New("the snapshot has the format %v, and this release reads up to [%d]; run a later release",
			data[:min(1, len(data))], ManifestFormat)
	}
	m := &Manifest{Manifest: new(snapshotv1.Manifest), Digest: digestOf(data), Bytes: data}
	valid := proto.Unmarshal(data[1:], m.Manifest) == nil && (m.Origin == "" || IsDigest(m.Origin)) && len(m.Files)+len(m.Disks) <= maxFiles
	valid = valid && keyIDForm.MatchString(m.ChunkKeyID())
	for name, sum := range m.Disks {
		valid = valid && nameForm.MatchString(name) && IsDigest(sum)
	}
	for name, f := range m.Files {
		valid = valid && nameForm.MatchString(name) && ValidFile(f)
	}
	valid = valid && len(m.Volumes) <= guest.VolumeSlots
	for _, v := range m.Volumes {
		valid = valid && v.Slot >= 0 && v.Slot < guest.VolumeSlots && IsDigest(v.Digest)
	}
	if !valid {
		return nil, apierr.Damaged.New("the manifest %s is malformed", m.Digest)
	}
	return m, nil
}

// ValidFile reports whether a file's chunks are in order, well formed and inside it.
func ValidFile(f *snapshotv1.File) bool {
	if f == nil || f.Size < 0 || f.Size > maxFileBytes || len(f.FirstReads) > MaxFirstReads {
		return false
	}
	last, inWindow := int64(0), 0
	for _, c := range f.Chunks {
		if c.Window < last || c.Window > f.Size/WindowBytes || c.Shift < 0 || c.Shift >= WindowPages {
			return false
		}
		if c.Window > last {
			last, inWindow = c.Window, 0
		}
		// Each chunk has a page of its own, so more would be useless.
		if inWindow++; inWindow > WindowPages || len(c.Pages) != WindowPages/8 || len(c.Id) != sha256.Size {
			return false
		}
		used := bytes.TrimRight(c.Pages, "\x00")
		if len(used) == 0 {
			return false
		}
		lastPage := FirstPage(c) + int64(8*(len(used)-1)+bits.Len8(used[len(used)-1])-1)
		if lastPage*page >= f.Size {
			return false
		}
	}
	return true
}

// PutManifest stores a manifest. It comes last, after all that it names.
func (s *Space) PutManifest(ctx context.Context, m *Manifest) error {
	key := s.path(manifests, m.Digest)
	return s.ensure(ctx, key, func() error { return storeFailed(s.store.Put(ctx, key, m.Bytes)) })
}

// GetManifest reads and checks a manifest. That needs no key.
func (s *Space) GetManifest(ctx context.Context, digest string) (*Manifest, error) {
	if !IsDigest(digest) {
		return nil, apierr.Damaged.New("%q is not the name of a manifest", digest)
	}
	key := s.path(manifests, digest)
	data, err := s.read(ctx, key, maxManifestBytes)
	if err != nil {
		return nil, err
	}
	if digestOf(data) != digest {
		return nil, damaged(key, errChecksum)
	}
	return parseManifest(data)
}
