package record

import (
	"bytes"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

const (
	// claimKey waits for a transaction that is claiming the same key.
	claimKey  = `INSERT INTO idempotency_keys (tenant_id, key, fingerprint) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING`
	readKey   = `SELECT fingerprint, response FROM idempotency_keys WHERE tenant_id = $1 AND key = $2`
	answerKey = `UPDATE idempotency_keys SET response = $3 WHERE tenant_id = $1 AND key = $2`
)

// KeyReused is the error for an idempotency key that another request has used.
func KeyReused(key string) error {
	return apierr.KeyReused.New("the idempotency key %q was used for another request; use a new key for each", key)
}

// Once runs change in a transaction, and puts its answer in resp. A call that
// repeats an idempotency key gets the first one's answer instead.
func Once(ctx context.Context, pool *pgxpool.Pool, fingerprint []byte, resp proto.Message, change func(pgx.Tx) (proto.Message, error)) error {
	tenant, key := rpcmeta.Get(ctx, rpcmeta.Tenant), rpcmeta.Get(ctx, rpcmeta.IdempotencyKey)
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if key != "" {
			claimed, err := tx.Exec(ctx, claimKey, tenant, key, fingerprint)
			if err != nil {
				return err
			}
			if claimed.RowsAffected() == 0 {
				var first, response []byte
				if err := tx.QueryRow(ctx, readKey, tenant, key).Scan(&first, &response); err != nil {
					return err
				}
				if !bytes.Equal(first, fingerprint) {
					return KeyReused(key)
				}
				return proto.Unmarshal(response, resp)
			}
		}
		answer, err := change(tx)
		if err != nil {
			return err
		}
		if proto.Merge(resp, answer); key == "" {
			return nil
		}
		data, err := proto.Marshal(resp)
		if err == nil {
			_, err = tx.Exec(ctx, answerKey, tenant, key, data)
		}
		return err
	})
}
