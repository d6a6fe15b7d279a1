// Package vault seals values by envelope encryption: each under a key of its own,
// and that key under a master key from a file, or a Secret of Kubernetes, that only the broker can read.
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
	"sync/atomic"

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
	place Place
	// loading is held for each trip to the place, which those who have the key that they need do not wait for.
	loading sync.Mutex
	held    atomic.Pointer[[][]byte]
}

type keyFile struct {
	Format int `json:"format"`
	// Keys are numbered by their place. The last is the one in use.
	Keys [][]byte `json:"keys"`
}

// Open reads the keys in a place. If there are none and mayCreate is set, it makes the first.
func Open(place Place, mayCreate bool) (*Vault, error) {
	v := &Vault{place: place}
	v.held.Store(new([][]byte))
	err := v.reload()
	if errors.Is(err, fs.ErrNotExist) && mayCreate {
		err = v.add()
	}
	return v, err
}

// reload takes in the keys that other brokers have added.
func (v *Vault) reload() error {
	v.loading.Lock()
	defer v.loading.Unlock()
	data, err := v.place.Read()
	if err != nil {
		return err
	}
	var file keyFile
	if err := atomicfile.DecodeJSON(v.place.String(), data, format, &file); err != nil {
		return err
	}
	misshapen := func(key []byte) bool { return len(key) != keyBytes }
	if len(file.Keys) < max(1, len(v.keys())) || slices.ContainsFunc(file.Keys, misshapen) {
		return fmt.Errorf("%s is damaged, or has lost keys", v.place)
	}
	v.held.Store(&file.Keys)
	return nil
}

// Rotate makes a new master key the one in use, once it is safely stored. Those
// that share the place must take turns.
func (v *Vault) Rotate() error {
	if err := v.reload(); err != nil {
		return err
	}
	return v.add()
}

func (v *Vault) add() error {
	v.loading.Lock()
	defer v.loading.Unlock()
	next := keyFile{Format: format, Keys: append(slices.Clip(v.keys()), newKey())}
	data, err := atomicfile.EncodeJSON(next)
	if err != nil {
		return err
	}
	if err := v.place.Write(data); err != nil {
		return err
	}
	v.held.Store(&next.Keys)
	return nil
}

func (v *Vault) keys() [][]byte { return *v.held.Load() }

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
	_ = v.reload() // Failing that, an older key serves.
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

// Reseal moves a value under the master key that Rotate has just made, without opening it.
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
