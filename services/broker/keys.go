package broker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/services/broker/internal/db"
)

func snapshotKeyLabel(tenant string) string { return fmt.Sprintf("the snapshot key of %q", tenant) }

// GetSnapshotKey believes the worker in nothing but its certificate.
func (b *broker) GetSnapshotKey(ctx context.Context, req *fleetv1.GetSnapshotKeyRequest) (*fleetv1.GetSnapshotKeyResponse, error) {
	placement := db.SnapshotKeyOfPlacementParams{ID: req.SandboxId, Generation: req.Generation, Worker: mtls.NameOf(mtls.Peer(ctx))}
	row, err := b.db.SnapshotKeyOfPlacement(ctx, placement)
	if err == nil && row.ID == nil {
		if err = b.addSnapshotKey(ctx, row.TenantID); err == nil {
			row, err = b.db.SnapshotKeyOfPlacement(ctx, placement)
		}
	}
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, apierr.Forbidden.New("sandbox %q is not placed on worker %s", req.SandboxId, placement.Worker)
	}
	if err != nil {
		return nil, err
	}
	key, err := b.vault.Unseal(row.Sealed, snapshotKeyLabel(row.TenantID))
	return &fleetv1.GetSnapshotKeyResponse{StoreId: row.StoreID, KeyId: *row.ID, Key: key}, err
}

// GetTemplateKey gives a scheduler that of any tenant.
func (b *broker) GetTemplateKey(
	ctx context.Context, req *fleetv1.GetTemplateKeyRequest,
) (*fleetv1.GetTemplateKeyResponse, error) {
	which := db.SnapshotKeyOfTemplatesParams{TenantID: req.Tenant}
	if peer := mtls.Peer(ctx); mtls.RoleOf(peer) != mtls.Scheduler {
		which.Worker = mtls.NameOf(peer)
	}
	row, err := b.db.SnapshotKeyOfTemplates(ctx, which)
	if err == nil && row.ID == nil {
		if err = b.addSnapshotKey(ctx, req.Tenant); err == nil {
			row, err = b.db.SnapshotKeyOfTemplates(ctx, which)
		}
	}
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, apierr.Forbidden.New("the caller has no use for the templates of tenant %q", req.Tenant)
	}
	if err != nil {
		return nil, err
	}
	key, err := b.vault.Unseal(row.Sealed, snapshotKeyLabel(req.Tenant))
	if err != nil {
		return nil, err
	}
	resp := new(fleetv1.GetTemplateKeyResponse)
	resp.KeyId, resp.Key = snapshot.TemplateKey(*row.ID, key)
	return resp, nil
}

func (b *broker) addSnapshotKey(ctx context.Context, tenant string) error {
	key := make([]byte, 32)
	rand.Read(key)
	return pgx.BeginFunc(ctx, b.postgres, func(tx pgx.Tx) error {
		q := b.db.WithTx(tx)
		if err := q.Lock(ctx); err != nil {
			return err
		}
		return q.SnapshotKeyAdd(ctx, db.SnapshotKeyAddParams{
			ID: "key-" + strings.ToLower(rand.Text()[:16]), TenantID: tenant, Sealed: b.vault.Seal(key, snapshotKeyLabel(tenant)),
		})
	})
}

func (b *broker) resealSnapshotKeys(ctx context.Context, q *db.Queries) error {
	keys, err := q.SnapshotKeyList(ctx)
	for i := 0; i < len(keys) && err == nil; i++ {
		k := db.SnapshotKeyResealParams{ID: keys[i].ID}
		if k.Sealed, err = b.vault.Reseal(keys[i].Sealed, snapshotKeyLabel(keys[i].TenantID)); err == nil {
			err = q.SnapshotKeyReseal(ctx, k)
		}
	}
	return err
}
