package scheduler

import (
	"bytes"
	"context"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

func errKeyReused(key string) error {
	return apierr.KeyReused.New("the idempotency key %q was used for another request; use a new key for each", key)
}

// mutate runs change in a transaction, and puts its answer in resp. A call that
// repeats an idempotency key gets the first one's answer instead.
func (s *scheduler) mutate(ctx context.Context, req, resp proto.Message, change func(*db.Queries) (proto.Message, error)) error {
	tenant, key, fingerprint := rpcmeta.Get(ctx, rpcmeta.Tenant), rpcmeta.Get(ctx, rpcmeta.IdempotencyKey), rpcmeta.Fingerprint(req)
	return pgx.BeginFunc(ctx, s.postgres, func(tx pgx.Tx) error {
		q := s.db.WithTx(tx)
		if key != "" {
			claimed, err := q.IdempotencyKeyClaim(ctx, db.IdempotencyKeyClaimParams{TenantID: tenant, Key: key, Fingerprint: fingerprint})
			if err != nil {
				return err
			}
			if claimed == 0 {
				first, err := q.IdempotencyKeyGet(ctx, db.IdempotencyKeyGetParams{TenantID: tenant, Key: key})
				if err != nil {
					return err
				}
				if !bytes.Equal(first.Fingerprint, fingerprint) {
					return errKeyReused(key)
				}
				return proto.Unmarshal(first.Response, resp)
			}
		}
		answer, err := change(q)
		if err != nil {
			return err
		}
		if proto.Merge(resp, answer); key == "" {
			return nil
		}
		data, err := proto.Marshal(resp)
		if err != nil {
			return err
		}
		return q.IdempotencyKeyAnswer(ctx, db.IdempotencyKeyAnswerParams{TenantID: tenant, Key: key, Response: data})
	})
}
