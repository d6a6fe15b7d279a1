package broker

import (
	"cmp"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/broker/internal/db"
)

const (
	rootLabel = "the interception root"
	day       = 24 * time.Hour

	rootLife = 3650 * day
	// intermediateLife is also how long HTTPS goes on without a broker.
	intermediateLife = day
	defaultOverlap   = 7 * day
	// backdating allows for guests whose clocks are slow.
	backdating = time.Hour
	maxRoots   = 4
)

type signer struct {
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

func (b *broker) signerOf(row db.Authority) (s signer, err error) {
	der, err := b.vault.Unseal(row.Sealed, rootLabel)
	if err != nil {
		return s, err
	}
	if s.key, err = x509.ParseECPrivateKey(der); err == nil {
		s.cert, err = x509.ParseCertificate(row.Certificate)
	}
	return s, err
}

func authorityTemplate(name string, life time.Duration) *x509.Certificate {
	return &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"Airlock"}, CommonName: name},
		NotBefore: time.Now().Add(-backdating), NotAfter: time.Now().Add(life),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
}

// addRoot has the root before, if there is one, vouch for the new one. So a guest
// that knows either accepts what is signed from now on.
func (b *broker) addRoot(ctx context.Context, q *db.Queries, before []db.Authority) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := authorityTemplate("Airlock egress root "+rand.Text()[:8], rootLife)
	der, err1 := x509.MarshalECPrivateKey(key)
	cert, err2 := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	row := db.AuthorityAddParams{Certificate: cert, Sealed: b.vault.Seal(der, rootLabel)}
	if len(before) > 0 {
		old, err := b.signerOf(before[0])
		if err != nil {
			return err
		}
		if row.Link, err = x509.CreateCertificate(rand.Reader, template, old.cert, key.Public(), old.key); err != nil {
			return err
		}
	}
	return q.AuthorityAdd(ctx, row)
}

func (b *broker) ensureRoot(ctx context.Context) error {
	return pgx.BeginFunc(ctx, b.postgres, func(tx pgx.Tx) error {
		q := b.db.WithTx(tx)
		if err := q.Lock(ctx); err != nil {
			return err
		}
		roots, err := q.AuthorityList(ctx)
		if err != nil {
			return err
		}
		if len(roots) == 0 {
			return b.addRoot(ctx, q, nil)
		}
		_, err = b.signerOf(roots[0])
		return err
	})
}

func (b *broker) RotateAuthority(ctx context.Context, req *airlockv1.RotateAuthorityRequest) (*emptypb.Empty, error) {
	overlap := defaultOverlap
	if req.Overlap != nil {
		overlap = req.Overlap.AsDuration()
	}
	resp := new(emptypb.Empty)
	return resp, b.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if err := cmp.Or(q.AuthorityRetireAll(ctx, overlap.Seconds()), q.AuthorityPrune(ctx)); err != nil {
			return nil, err
		}
		roots, err := q.AuthorityList(ctx)
		if err != nil || len(roots) >= maxRoots {
			return nil, cmp.Or(err, apierr.LimitReached.New("%d roots overlap already; wait for one to retire, or rotate with no overlap", maxRoots))
		}
		return &emptypb.Empty{}, b.addRoot(ctx, q, roots)
	})
}

func (b *broker) IssueIntermediate(ctx context.Context, req *fleetv1.IssueIntermediateRequest) (*fleetv1.IssueIntermediateResponse, error) {
	public, err := x509.ParsePKIXPublicKey(req.PublicKey)
	if err != nil {
		return nil, apierr.Invalid.New("public_key: %v", err)
	}
	roots, err := b.db.AuthorityList(ctx)
	if err != nil || len(roots) == 0 {
		return nil, errors.Join(errors.New("no root was read"), err)
	}
	root, err := b.signerOf(roots[0])
	if err != nil {
		return nil, err
	}
	template := authorityTemplate("Airlock egress gateway", intermediateLife)
	template.MaxPathLenZero, template.ExtKeyUsage = true, []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	der, err := x509.CreateCertificate(rand.Reader, template, root.cert, public, root.key)
	resp := &fleetv1.IssueIntermediateResponse{Chain: [][]byte{der}}
	for _, newer := range roots[:len(roots)-1] {
		resp.Chain = append(resp.Chain, newer.Link)
	}
	return resp, err
}
