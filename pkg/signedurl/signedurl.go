// Package signedurl checks the signatures of E2B's file URLs. A signature is the SHA-256 of
// a head, a token and a tail. The URL names no token, so each candidate is tried.
package signedurl

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding"
	"hash"
)

// Matcher tries tokens against one signature.
type Matcher struct {
	hash                    hash.Hash
	afterHead, sum, scratch []byte
}

// NewMatcher hashes the head once, so that a long path costs no more than a short one.
func NewMatcher(head, sum []byte) *Matcher {
	m := &Matcher{hash: sha256.New(), sum: sum}
	m.hash.Write(head)
	m.afterHead, _ = m.hash.(encoding.BinaryMarshaler).MarshalBinary() // That of SHA-256 never fails.
	return m
}

// Matches reports whether the token made the signature.
func (m *Matcher) Matches(token, tail string) bool {
	if m.hash.(encoding.BinaryUnmarshaler).UnmarshalBinary(m.afterHead) != nil {
		return false
	}
	m.scratch = append(append(m.scratch[:0], token...), tail...)
	m.hash.Write(m.scratch)
	return subtle.ConstantTimeCompare(m.hash.Sum(m.scratch[:0]), m.sum) == 1
}
