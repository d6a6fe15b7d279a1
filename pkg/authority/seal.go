package authority

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
)

// sealFormat is the first byte of what Seal returns.
const sealFormat = 1

func (a *Authority) aead(purpose string) cipher.AEAD {
	// With a key that has been parsed, and these sizes, none of these can fail.
	seed, _ := a.account.Seed()
	key, _ := hkdf.Key(sha256.New, seed, nil, purpose, 32)
	block, _ := aes.NewCipher(key)
	gcm, _ := cipher.NewGCMWithRandomNonce(block)
	return gcm
}

// Seal encrypts data for those who have the authority, and for one purpose.
func (a *Authority) Seal(purpose string, data []byte) []byte {
	return a.aead(purpose).Seal([]byte{sealFormat}, nil, data, nil)
}

// Unseal undoes Seal.
func (a *Authority) Unseal(purpose string, sealed []byte) (data []byte, ok bool) {
	if len(sealed) == 0 || sealed[0] != sealFormat {
		return nil, false
	}
	data, err := a.aead(purpose).Open(nil, nil, sealed[1:], nil)
	return data, err == nil
}
