package tenants

import (
	"context"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/signedurl"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	// maxSigners is how many tokens one search tries.
	maxSigners  = 40_000
	sealPurpose = "a token that signs URLs for "
	// Anyone can cause a search, so each is followed by a rest of restFactor times its length, up to maxRest.
	restFactor = 3
	maxRest    = time.Second
)

// Signers keeps the tokens that sign URLs. A signature cannot be checked against a token's hash.
type Signers struct {
	db        *database.DB
	authority *authority.Authority
	// turn is held by the one search that runs or rests.
	turn chan struct{}
}

// NewSigners seals tokens for those who have the authority.
func NewSigners(d *database.DB, a *authority.Authority) *Signers {
	return &Signers{db: d, authority: a, turn: make(chan struct{}, 1)}
}

func (s *Signers) seal(sandbox, token string) []byte {
	return s.authority.Seal(sealPurpose+sandbox, []byte(token))
}

// open gives "" for what was not sealed, or was under an authority that has been replaced.
func (s *Signers) open(sandbox string, sealed []byte) string {
	token, _ := s.authority.Unseal(sealPurpose+sandbox, sealed)
	return string(token)
}

// keep seals a token that has no usable copy, such as one that an earlier release made.
func (s *Signers) keep(ctx context.Context, q *db.Queries, row db.ApiKey, token string) error {
	if s.open(row.SandboxID, row.Sealed) != "" {
		return nil
	}
	return q.TokenSeal(ctx, db.TokenSealParams{Sha256: row.Sha256, Sealed: s.seal(row.SandboxID, token)})
}

// FindSigner implements the gateways' call.
func (s *Signers) FindSigner(ctx context.Context, req *fleetv1.FindSignerRequest) (*fleetv1.FindSignerResponse, error) {
	if req.SandboxId == "" {
		select {
		case s.turn <- struct{}{}:
		case <-ctx.Done():
			return nil, apierr.Unavailable.New("the signature was not checked in time")
		}
		defer s.endTurn(time.Now())
	}
	rows, err := s.candidates(ctx, req.SandboxId)
	if err != nil {
		return nil, err
	}
	matcher := signedurl.NewMatcher(req.Head, req.Sha256)
	for _, row := range rows {
		token := s.open(row.SandboxID, row.Sealed)
		for _, tail := range req.Tails {
			if token != "" && matcher.Matches(token, tail) {
				return &fleetv1.FindSignerResponse{SandboxId: row.SandboxID, Token: token}, nil
			}
		}
	}
	return &fleetv1.FindSignerResponse{}, nil
}

func (s *Signers) endTurn(began time.Time) {
	time.AfterFunc(min(restFactor*time.Since(began), maxRest), func() { <-s.turn })
}

func (s *Signers) candidates(ctx context.Context, sandbox string) ([]db.SignerListRow, error) {
	if sandbox == "" {
		return s.db.SignerList(ctx, maxSigners)
	}
	own, err := s.db.SignerListOfSandbox(ctx, database.Storable(sandbox))
	var rows []db.SignerListRow
	for _, row := range own {
		rows = append(rows, db.SignerListRow(row))
	}
	return rows, err
}
