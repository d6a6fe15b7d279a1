package broker

import (
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/secret"
	"github.com/airlock/airlock/services/broker/internal/webhooks"
)

func (b *broker) RotateMasterKey(ctx context.Context, req *airlockv1.RotateMasterKeyRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	return resp, b.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if err := b.vault.Rotate(); err != nil {
			return nil, err
		}
		for _, reseal := range []func(context.Context, *db.Queries) error{
			b.resealSecrets, b.resealRoots, b.resealSnapshotKeys, b.resealWebhooks,
		} {
			if err := reseal(ctx, q); err != nil {
				return nil, err
			}
		}
		return new(emptypb.Empty), nil
	})
}

func (b *broker) resealSecrets(ctx context.Context, q *db.Queries) error {
	rows, err := q.SecretListAll(ctx)
	if err != nil {
		return err
	}
	for _, row := range rows {
		s := db.SecretResealParams{TenantID: row.TenantID, Name: row.Name}
		if s.Sealed, err = b.vault.Reseal(row.Sealed, secret.Label(s.TenantID, s.Name, row.Kind)); err != nil {
			return err
		}
		if row.Token != nil {
			if s.Token, err = b.vault.Reseal(row.Token, secret.TokenLabel(s.TenantID, s.Name)); err != nil {
				return err
			}
		}
		if err := q.SecretReseal(ctx, s); err != nil {
			return err
		}
	}
	return nil
}

func (b *broker) resealRoots(ctx context.Context, q *db.Queries) error {
	if err := q.AuthorityPrune(ctx); err != nil {
		return err
	}
	roots, err := q.AuthorityList(ctx)
	if err != nil {
		return err
	}
	for _, root := range roots {
		sealed, err := b.vault.Reseal(root.Sealed, rootLabel)
		if err != nil {
			return err
		}
		if err := q.AuthorityReseal(ctx, db.AuthorityResealParams{ID: root.ID, Sealed: sealed}); err != nil {
			return err
		}
	}
	return nil
}

func (b *broker) resealWebhooks(ctx context.Context, q *db.Queries) error {
	rows, err := q.WebhookListAll(ctx)
	if err != nil {
		return err
	}
	for _, row := range rows {
		sealed, err := b.vault.Reseal(row.Sealed, webhooks.Label(row.ID))
		if err != nil {
			return err
		}
		if err := q.WebhookReseal(ctx, db.WebhookResealParams{ID: row.ID, Sealed: sealed}); err != nil {
			return err
		}
	}
	return nil
}
