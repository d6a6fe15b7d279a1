package mtls

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
)

const renewDeadline = 15 * time.Second

// WithNewKey makes a key, and returns it with the papers that certify gives for it.
func WithNewKey(certify func(public []byte) ([]byte, error)) ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	public, err1 := x509.MarshalPKIXPublicKey(key.Public())
	private, err2 := x509.MarshalPKCS8PrivateKey(key)
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	file, err := certify(public)
	return append(file, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})...), err
}

// Request asks a scheduler for a new identity's file. Its key never leaves us.
func (id *Identity) Request(ctx context.Context, schedulers string, role Role) ([]byte, error) {
	conn, err := id.Dial(schedulers, Scheduler)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, renewDeadline)
	defer cancel()
	return WithNewKey(func(public []byte) ([]byte, error) {
		resp, err := fleetv1.NewIdentityServiceClient(conn).Renew(ctx, &fleetv1.RenewRequest{PublicKey: public, Role: string(role)}, grpc.WaitForReady(true))
		if err != nil {
			return nil, fmt.Errorf("the scheduler gave no identity: %s", apierr.Message(err))
		}
		return resp.Pem, nil
	})
}

// KeepFresh renews the identity after a third of its life, which leaves the rest
// for an outage.
func (id *Identity) KeepFresh(ctx context.Context, renew func(context.Context) ([]byte, error)) {
	for ctx.Err() == nil {
		issued, end := id.leaf().NotBefore.Add(Backdating), id.leaf().NotAfter
		life := end.Sub(issued)
		// In short sleeps, since timers stand still while a machine does.
		if wait := time.Until(issued.Add(life / 3)); wait > 0 {
			daemon.Sleep(ctx, min(wait, time.Minute))
			continue
		}
		file, err := renew(ctx)
		if err == nil {
			err = id.Replace(file)
		}
		if err != nil && ctx.Err() == nil {
			slog.Warn("the service's identity was not renewed", "expires", end, "error", err)
		}
		daemon.Sleep(ctx, min(life/20, time.Minute))
	}
}
