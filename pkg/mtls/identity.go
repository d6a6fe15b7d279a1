// Package mtls is how services know each other: mutual TLS, with the role of
// each in its certificate, which it renews as it runs.
package mtls

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"
)

// Role is a kind of service.
type Role string

// The roles.
const (
	Gateway   Role = "gateway"
	Scheduler Role = "scheduler"
	Worker    Role = "worker"
	Egress    Role = "egress"
	Broker    Role = "broker"
	Builder   Role = "builder"
)

// Hostname is what stands for the role in a certificate.
func (r Role) Hostname() string { return string(r) + ".airlock.internal" }

// Backdating is how long before its issue a certificate is valid, for slow clocks.
const Backdating = time.Hour

// NATSBlock is the PEM type of a NATS user's JWT and seed, with a space between.
const NATSBlock = "NATS USER"

// Format begins the files of identities and authorities, and says their version.
var Format = pem.EncodeToMemory(&pem.Block{Type: "AIRLOCK FORMAT", Bytes: []byte("1")})

// Block returns the content of a file's first PEM block of a type.
func Block(file []byte, kind string) []byte {
	for block, rest := pem.Decode(file); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == kind {
			return block.Bytes
		}
	}
	return nil
}

// CheckFormat refuses a file that this release cannot read.
func CheckFormat(file []byte) error {
	if !bytes.Equal(Block(file, "AIRLOCK FORMAT"), Block(Format, "AIRLOCK FORMAT")) {
		return errors.New("it is not Airlock's, or is from a later release")
	}
	return nil
}

// Identity is one service's credentials.
type Identity struct {
	root    *x509.Certificate
	roots   *x509.CertPool
	current atomic.Pointer[papers]
}

// papers are the part of an identity that is renewed.
type papers struct {
	cert              tls.Certificate
	natsJWT, natsSeed string
}

// Parse reads PEM with a key, its certificate and, after that, the root to trust.
func Parse(file []byte) (*Identity, error) {
	cert, err := tls.X509KeyPair(file, file)
	if err = errors.Join(CheckFormat(file), err); err != nil {
		return nil, fmt.Errorf("read an identity: %w", err)
	}
	root, err := x509.ParseCertificate(cert.Certificate[len(cert.Certificate)-1])
	if err != nil || !root.IsCA || len(cert.Leaf.Subject.OrganizationalUnit) != 1 {
		return nil, errors.Join(errors.New("an identity must hold a service's certificate, and then the root's"), err)
	}
	id, p := &Identity{root: root, roots: x509.NewCertPool()}, &papers{cert: cert}
	p.natsJWT, p.natsSeed, _ = strings.Cut(string(Block(file, NATSBlock)), " ")
	id.roots.AddCert(root)
	id.current.Store(p)
	return id, nil
}

// Replace puts a renewed file to use, for all connections from now on.
func (id *Identity) Replace(file []byte) error {
	next, err := Parse(file)
	if err == nil {
		id.current.Store(next.current.Load())
	}
	return err
}

func (id *Identity) leaf() *x509.Certificate { return id.current.Load().cert.Leaf }

// Role is the service's.
func (id *Identity) Role() Role { return Role(id.leaf().Subject.OrganizationalUnit[0]) }

// Name tells it from others of its role. An egress gateway has its worker's.
func (id *Identity) Name() string { return id.leaf().Subject.CommonName }

// Root is the certificate that all services trust.
func (id *Identity) Root() *x509.Certificate { return id.root }

// NATS gives the present credentials for the bus, if the role has any.
func (id *Identity) NATS() (jwt, seed string) {
	p := id.current.Load()
	return p.natsJWT, p.natsSeed
}

// Matches reports whether two identities have one name, in one fleet.
func (id *Identity) Matches(other *Identity) bool {
	return id.Name() == other.Name() && id.root.Equal(other.root)
}

// Expired reports whether it is too late to renew it.
func (id *Identity) Expired() bool { return id.checkExpiry() != nil }
