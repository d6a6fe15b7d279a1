// Package vault seals values by envelope encryption: each under a key of its own,
// and that key under a master key from a file that only the broker can read.
//
// A sealed value is a format byte, the master key's number in four bytes, the
// wrapped key, and the value. Both are AES-256-GCM with the nonce first, and are
// bound to the value's label, so one row cannot be passed off as another.
package vault

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"github.com/airlock/airlock/pkg/atomicfile"
)

const (
	format       = 1
	keyBytes     = 32
	headBytes    = 5
	wrappedBytes = 12 + keyBytes + 16
)

// Vault holds the master keys. Old ones stay, so that old backups open.
type Vault struct {
	path string
	mu   sync.Mutex
	file keyFile
}

type keyFile struct {
	Format int `json:"format"`
	// Keys are numbered by their place. The last is the one in use.
	Keys [][]byte `json:"keys"`
}

// Open reads the keys at path. If there are none and mayCreate is set, it makes the first.
func Open(path string, mayCreate bool) (*Vault, error) {
	v := &Vault{path: path}
	err := v.reload()
	if errors.Is(err, fs.ErrNotExist) && mayCreate {
		err = v.add()
	}
	return v, err
}

// reload takes in the keys that other brokers have added to the file.
func (v *Vault) reload() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	var file keyFile
	if err := atomicfile.ReadJSON(v.path, format, &file); err != nil {
		return err
	}
	if len(file.Keys) < max(1, len(v.file.Keys)) || slices.ContainsFunc(file.Keys, func(k []byte) bool { return len(k) != keyBytes }) {
		return fmt.Errorf("%s is damaged, or has lost keys", v.path)
	}
	v.file = file
	return nil
}

// Rotate makes a new master key the one in use, once it is safely on disk. Those
// that share the file must take turns.
func (v *Vault) Rotate() error {
	if err := v.reload(); err != nil {
		return err
	}
	return v.add()
}

func (v *Vault) add() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	next := keyFile{Format: format, Keys: append(slices.Clip(v.file.Keys), newKey())}
	if err := atomicfile.WriteJSON(v.path, next, 0o600); err != nil {
		return err
	}
	v.file = next
	return nil
}

func (v *Vault) keys() [][]byte {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.file.Keys
}

func newKey() []byte {
	key := make([]byte, keyBytes)
	rand.Read(key)
	return key
}

func aead(key []byte) cipher.AEAD {
	block, _ := aes.NewCipher(key) // The size is right.
	gcm, _ := cipher.NewGCMWithRandomNonce(block)
	return gcm
}

func (v *Vault) wrap(key []byte, label string) []byte {
	_ = v.reload() // Failing that, an older key serves.
	keys := v.keys()
	head := binary.BigEndian.AppendUint32([]byte{format}, uint32(len(keys)-1))
	return aead(keys[len(keys)-1]).Seal(head, nil, key, []byte(label))
}

func (v *Vault) unwrap(sealed []byte, label string) (key, rest []byte, err error) {
	if len(sealed) >= headBytes && int(binary.BigEndian.Uint32(sealed[1:])) >= len(v.keys()) {
		_ = v.reload() // What is lacking is reported below.
	}
	keys := v.keys()
	if len(sealed) < headBytes+wrappedBytes || sealed[0] != format || int(binary.BigEndian.Uint32(sealed[1:])) >= len(keys) {
		return nil, nil, fmt.Errorf("%s is damaged, or sealed under a master key that this broker lacks", label)
	}
	key, err = aead(keys[binary.BigEndian.Uint32(sealed[1:])]).Open(nil, nil, sealed[headBytes:headBytes+wrappedBytes], []byte(label))
	if err != nil {
		return nil, nil, fmt.Errorf("%s does not open under this broker's master key", label)
	}
	return key, sealed[headBytes+wrappedBytes:], nil
}

// Seal encrypts a value.
func (v *Vault) Seal(value []byte, label string) []byte {
	key := newKey()
	return aead(key).Seal(v.wrap(key, label), nil, value, []byte(label))
}

// Unseal undoes Seal.
func (v *Vault) Unseal(sealed []byte, label string) ([]byte, error) {
	key, rest, err := v.unwrap(sealed, label)
	if err != nil {
		return nil, err
	}
	return aead(key).Open(nil, nil, rest, []byte(label))
}

// Reseal moves a value under the master key in use, without opening it.
func (v *Vault) Reseal(sealed []byte, label string) ([]byte, error) {
	key, rest, err := v.unwrap(sealed, label)
	if err != nil {
		return nil, err
	}
	return append(v.wrap(key, label), rest...), nil
}

// Blind turns a digest of a secret into one that cannot be tried against guesses.
func (v *Vault) Blind(digest []byte) []byte {
	mac := hmac.New(sha256.New, append([]byte("blind"), v.keys()[0]...))
	mac.Write(digest)
	return mac.Sum(nil)
}
