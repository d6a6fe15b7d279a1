// Package authority issues the services' identities: certificates for mutual TLS,
// and users of NATS. Only schedulers hold it.
package authority

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nkeys"

	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/policy"
)

const (
	rootLife     = 30 * 365 * 24 * time.Hour
	accountBlock = "NATS ACCOUNT"
)

// Authority is a root certificate and a NATS account, with their keys.
type Authority struct {
	root    *x509.Certificate
	key     crypto.PrivateKey
	account nkeys.KeyPair
}

func block(kind string, data []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data})
}

// Generate returns the file of a new authority.
func Generate() ([]byte, error) {
	key, err1 := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	account, err2 := nkeys.CreateAccount()
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	root := valid(&x509.Certificate{
		Subject: pkix.Name{CommonName: "Airlock services"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}, rootLife)
	cert, err1 := x509.CreateCertificate(rand.Reader, root, root, key.Public(), key)
	private, err2 := x509.MarshalPKCS8PrivateKey(key)
	seed, err3 := account.Seed()
	return slices.Concat(mtls.Format, block("CERTIFICATE", cert), block("PRIVATE KEY", private), block(accountBlock, seed)), errors.Join(err1, err2, err3)
}

// Parse reads what Generate returned.
func Parse(file []byte) (*Authority, error) {
	pair, err1 := tls.X509KeyPair(file, file)
	account, err2 := nkeys.FromSeed(mtls.Block(file, accountBlock))
	if err := errors.Join(mtls.CheckFormat(file), err1, err2); err != nil {
		return nil, fmt.Errorf("it is not the authority's file that `airlockd init` makes: %w", err)
	}
	return &Authority{root: pair.Leaf, key: pair.PrivateKey, account: account}, nil
}

// Read reads the file at path.
func Read(path string) (*Authority, error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	a, err := Parse(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return a, nil
}

func valid(c *x509.Certificate, life time.Duration) *x509.Certificate {
	now := time.Now()
	c.NotBefore, c.NotAfter = now.Add(-mtls.Backdating), now.Add(life)
	return c
}

// sign returns a certificate for a key in PKIX form, and the root's.
func (a *Authority) sign(template *x509.Certificate, public []byte) ([]byte, error) {
	key, err := x509.ParsePKIXPublicKey(public)
	if err != nil {
		return nil, err
	}
	template.KeyUsage = x509.KeyUsageDigitalSignature
	cert, err := x509.CreateCertificate(rand.Reader, template, a.root, key, a.key)
	return slices.Concat(block("CERTIFICATE", cert), block("CERTIFICATE", a.root.Raw)), err
}

func (a *Authority) certificate(role mtls.Role, name string, public []byte, life time.Duration) ([]byte, error) {
	if !bus.WorkerName.MatchString(name) {
		return nil, fmt.Errorf("the name %q: want up to 63 letters, digits, '-' and '_'", name)
	}
	certs, err := a.sign(valid(&x509.Certificate{
		Subject: pkix.Name{OrganizationalUnit: []string{string(role)}, CommonName: name}, DNSNames: []string{role.Hostname()},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, life), public)
	return slices.Concat(mtls.Format, certs), err
}

// Certify returns an identity's file, less its key.
func (a *Authority) Certify(role mtls.Role, name string, public []byte, life time.Duration) ([]byte, error) {
	file, err := a.certificate(role, name, public, life)
	if err != nil {
		return nil, err
	}
	user, err := a.natsUser(role, name, life)
	return append(file, user...), err
}

// Issue returns a whole identity's file.
func (a *Authority) Issue(role mtls.Role, name string, life time.Duration) ([]byte, error) {
	return mtls.WithNewKey(func(public []byte) ([]byte, error) { return a.Certify(role, name, public, life) })
}

// Identity is Issue, for use in this process.
func (a *Authority) Identity(role mtls.Role, name string, life time.Duration) (*mtls.Identity, error) {
	file, err := a.Issue(role, name, life)
	if err != nil {
		return nil, err
	}
	return mtls.Parse(file)
}

// Token returns what a service can join with.
func (a *Authority) Token(role mtls.Role, name string, life time.Duration) (string, error) {
	file, err := mtls.WithNewKey(func(public []byte) ([]byte, error) { return a.certificate(role, name, public, life) })
	return mtls.Token(file), err
}

// ServerPair returns a key and a certificate for a server that is not one of our
// services, such as NATS. It has no role, and lasts as long as the root.
func (a *Authority) ServerPair(hosts []string) ([]byte, error) {
	template := valid(&x509.Certificate{ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}}, time.Until(a.root.NotAfter))
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else if name, ok := policy.Name(host); ok && !strings.HasSuffix(name, ".airlock.internal") {
			template.DNSNames = append(template.DNSNames, name)
		} else {
			return nil, fmt.Errorf("%q is not a host's name or address; leave out any scheme and port", host)
		}
	}
	return mtls.WithNewKey(func(public []byte) ([]byte, error) { return a.sign(template, public) })
}

// RootPEM is the certificate that vouches for all the others.
func (a *Authority) RootPEM() []byte { return block("CERTIFICATE", a.root.Raw) }
