package scheduler

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/mtls"
)

const (
	defaultIdentityLife = 30 * 24 * time.Hour
	minIdentityLife     = 10 * time.Second
	defaultJoinLife     = time.Hour
)

// Renew believes the caller in nothing but its certificate.
func (s *scheduler) Renew(ctx context.Context, req *fleetv1.RenewRequest) (*fleetv1.RenewResponse, error) {
	peer, role := mtls.Peer(ctx), mtls.Role(req.Role)
	own, name := mtls.RoleOf(peer), mtls.NameOf(peer)
	// A connection outlasts the certificate that it was made with.
	if time.Now().After(peer.PeerCertificates[0].NotAfter) || role != own && (own != mtls.Worker || role != mtls.Egress) {
		return nil, apierr.Forbidden.New("that identity is not the caller's to renew")
	}
	if own == mtls.Worker || own == mtls.Egress {
		if err := s.checkNotRemoved(ctx, name); err != nil {
			return nil, err
		}
	}
	file, err := s.authority.Certify(role, name, req.PublicKey, s.identityLife)
	return &fleetv1.RenewResponse{Pem: file}, err
}

func (s *scheduler) checkNotRemoved(ctx context.Context, worker string) error {
	w, err := s.db.WorkerGet(ctx, worker)
	if w.Removed {
		return apierr.Forbidden.New("worker %s has been removed, and its name is not used again; choose another", worker)
	}
	if errors.Is(err, pgx.ErrNoRows) {
		return nil
	}
	return err
}

func (s *scheduler) CreateJoinToken(ctx context.Context, req *airlockv1.CreateJoinTokenRequest) (*airlockv1.JoinToken, error) {
	if err := s.checkNotRemoved(ctx, req.Name); err != nil {
		return nil, err
	}
	life := cmp.Or(req.Ttl.AsDuration(), defaultJoinLife)
	token, err := s.authority.Token(mtls.Worker, req.Name, life)
	return &airlockv1.JoinToken{Token: token, ExpireTime: timestamppb.New(time.Now().Add(life))}, err
}
