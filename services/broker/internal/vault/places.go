package vault

import (
	"context"
	"fmt"
	"io/fs"
	"os"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/kube"
)

// Place is where the master keys are kept.
type Place interface {
	fmt.Stringer
	// Read gives fs.ErrNotExist if there are none yet.
	Read() ([]byte, error)
	// Write is durable once it has returned.
	Write(data []byte) error
}

// File is a Place on a disk.
type File string

func (f File) String() string { return string(f) }

// Read implements Place.
func (f File) Read() ([]byte, error) { return os.ReadFile(string(f)) }

// Write implements Place.
func (f File) Write(data []byte) error { return atomicfile.Write(string(f), data, 0o600) }

// Secret is a Place in Kubernetes. A mounted one could not be written, and would be up to a minute behind.
type Secret struct {
	Cluster *kube.Client
	Name    string
}

const secretItem = "master-keys.json"

func (s Secret) String() string { return "the Secret " + s.Name }

// Read implements Place.
func (s Secret) Read() ([]byte, error) {
	secret, err := s.Cluster.GetSecret(context.Background(), s.Name)
	if err != nil {
		return nil, err
	}
	if secret.Data[secretItem] == nil {
		return nil, fmt.Errorf("%s in %s: %w", secretItem, s, fs.ErrNotExist)
	}
	return secret.Data[secretItem], nil
}

// Write implements Place.
func (s Secret) Write(data []byte) error {
	secret, err := s.Cluster.GetSecret(context.Background(), s.Name)
	if err != nil {
		return err
	}
	secret.Data[secretItem] = data
	return s.Cluster.SaveSecret(context.Background(), secret)
}
