package workers

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/services/scheduler/internal/database"
)

const defaultJoinLife = time.Hour

// Identities issues the certificates by which workers and the other services are known.
type Identities struct {
	fleetv1.UnsafeIdentityServiceServer
	DB        *database.DB
	Authority *authority.Authority
	// Life is that of each certificate.
	Life time.Duration
}

// Renew believes the caller in nothing but its certificate.
func (i *Identities) Renew(ctx context.Context, req *fleetv1.RenewRequest) (*fleetv1.RenewResponse, error) {
	peer := mtls.Peer(ctx)
	own := mtls.RoleOf(peer)
	name := mtls.NameOf(peer)
	wanted := mtls.Role(req.Role)
	// A connection outlasts the certificate that it was made with.
	expired := time.Now().After(peer.PeerCertificates[0].NotAfter)
	entitled := wanted == own || own == mtls.Worker && wanted == mtls.Egress
	if expired || !entitled {
		return nil, apierr.Forbidden.New("that identity is not the caller's to renew")
	}
	file, err := i.Authority.Certify(wanted, name, req.PublicKey, i.Life)
	return &fleetv1.RenewResponse{Pem: file}, err
}

// CreateJoinToken implements the API's call.
func (i *Identities) CreateJoinToken(
	ctx context.Context, req *airlockv1.CreateJoinTokenRequest,
) (*airlockv1.JoinToken, error) {
	life := cmp.Or(req.Ttl.AsDuration(), defaultJoinLife)
	token, err := i.Token(ctx, mtls.Worker, req.Name, life)
	return &airlockv1.JoinToken{Token: token, ExpireTime: timestamppb.New(time.Now().Add(life))}, err
}

// Token makes a join token, but none for a worker that has been removed.
func (i *Identities) Token(ctx context.Context, role mtls.Role, name string, life time.Duration) (string, error) {
	if role == mtls.Worker {
		if err := mtls.Removed(i.DB.WorkerIsRemoved).Check(ctx, name); err != nil {
			return "", err
		}
	}
	return i.Authority.Token(role, name, life)
}
