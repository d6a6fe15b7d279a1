package egress

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/policy"
)

const (
	// renewInterval is also how soon a new root of the broker's is in use.
	renewInterval = 15 * time.Second
	maxLeaves     = 4096
)

// minter makes the certificates that guests are shown, under an intermediate that
// the broker renews. Its keys never leave this process.
type minter struct {
	authority          fleetv1.AuthorityServiceClient
	issuerKey, leafKey *ecdsa.PrivateKey
	// tried is closed once the broker has been asked for the first time.
	tried chan struct{}

	mu     sync.Mutex
	issuer *x509.Certificate
	chain  [][]byte
	leaves map[string]*tls.Certificate
}

func newMinter(authority fleetv1.AuthorityServiceClient) (*minter, error) {
	issuerKey, err1 := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	leafKey, err2 := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	return &minter{authority: authority, issuerKey: issuerKey, leafKey: leafKey, tried: make(chan struct{})}, errors.Join(err1, err2)
}

func (m *minter) keepFresh(ctx context.Context) {
	err := m.renew(ctx)
	close(m.tried)
	for {
		wait := renewInterval
		if err != nil {
			slog.Warn("the intermediate certificate was not renewed", "error", err)
			wait = 2 * time.Second
		}
		if !daemon.Sleep(ctx, wait) {
			return
		}
		err = m.renew(ctx)
	}
}

func (m *minter) renew(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, renewInterval)
	defer cancel()
	public, err := x509.MarshalPKIXPublicKey(m.issuerKey.Public())
	if err != nil {
		return err
	}
	resp, err := m.authority.IssueIntermediate(ctx, &fleetv1.IssueIntermediateRequest{PublicKey: public})
	if err != nil || len(resp.Chain) == 0 {
		return errors.Join(errors.New("the broker gave none"), err)
	}
	issuer, err := x509.ParseCertificate(resp.Chain[0])
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.issuer, m.chain, m.leaves = issuer, resp.Chain, map[string]*tls.Certificate{}
	return nil
}

func (m *minter) certificate(ctx context.Context, t policy.Target) (*tls.Certificate, error) {
	select {
	case <-m.tried:
	case <-ctx.Done():
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.issuer == nil || time.Now().After(m.issuer.NotAfter) {
		return nil, errors.New("the gateway has no certificate, since the broker is down")
	}
	if cert := m.leaves[t.Host()]; cert != nil {
		return cert, nil
	}
	leaf := &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"Airlock"}}, NotBefore: m.issuer.NotBefore, NotAfter: m.issuer.NotAfter,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}, BasicConstraintsValid: true,
	}
	if t.Name != "" {
		leaf.DNSNames = []string{t.Name}
	} else {
		leaf.IPAddresses = []net.IP{t.Addr.AsSlice()}
	}
	der, err := x509.CreateCertificate(rand.Reader, leaf, m.issuer, m.leafKey.Public(), m.issuerKey)
	if err != nil {
		return nil, err
	}
	if len(m.leaves) >= maxLeaves {
		clear(m.leaves)
	}
	m.leaves[t.Host()] = &tls.Certificate{Certificate: append([][]byte{der}, m.chain...), PrivateKey: m.leafKey}
	return m.leaves[t.Host()], nil
}
