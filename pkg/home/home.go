// Package home is what a local stack leaves in AIRLOCK_HOME for clients: where
// it listens, its first key, and the socket that stops it.
package home

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/airlock/airlock/pkg/atomicfile"
)

const accessFormat = 1

// Access is how to call a local stack.
type Access struct {
	Format int    `json:"format"`
	URL    string `json:"url"`
	APIKey string `json:"api_key"`
}

// AccessFile is the path of a home's Access. Only its owner can read it.
func AccessFile(home string) string { return filepath.Join(home, "client.json") }

// ControlSocket is the path of the socket on which a home's supervisor listens.
func ControlSocket(home string) string { return filepath.Join(home, "control.sock") }

// LogFile is the path of a service's log.
func LogFile(home, service string) string { return filepath.Join(home, "logs", service+".log") }

// ReadAccess reads a home's Access.
func ReadAccess(home string) (Access, error) {
	var a Access
	err := atomicfile.ReadJSON(AccessFile(home), accessFormat, &a)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = fmt.Errorf("no stack has been started in %s; run `airlock up --detach`, or set AIRLOCK_URL and AIRLOCK_API_KEY (%w)", home, fs.ErrNotExist)
	case errors.Is(err, fs.ErrPermission):
		err = fmt.Errorf("the stack in %s belongs to another user; use sudo, or set AIRLOCK_URL and AIRLOCK_API_KEY (%w)", home, fs.ErrPermission)
	}
	return a, err
}

// WriteAccess replaces a home's Access.
func WriteAccess(home string, a Access) error {
	a.Format = accessFormat
	return atomicfile.WriteJSON(AccessFile(home), a, 0o600)
}

// NewKey makes the secret of a first API key.
func NewKey() string {
	secret := make([]byte, 24)
	rand.Read(secret)
	return "airlock_" + hex.EncodeToString(secret)
}
