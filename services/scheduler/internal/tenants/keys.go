package tenants

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/ports"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
)

const (
	maxKeys   = 1000
	keyPrefix = "key-"
)

// Keys is the API's KeyService.
type Keys struct {
	airlockv1.UnsafeKeyServiceServer
	DB *database.DB
}

// AddFirst stores the hash of the operator's first key, unless it is there or none is given.
func (k *Keys) AddFirst(ctx context.Context, sha256Hex string) error {
	if sha256Hex == "" {
		return nil
	}
	sum, err := hex.DecodeString(sha256Hex)
	if err != nil || len(sum) != sha256.Size {
		return errors.New("AIRLOCK_FIRST_KEY_SHA256: want 64 hex digits")
	}
	if err := k.DB.APIKeyAddOperator(ctx, sum); err != nil {
		return fmt.Errorf("store the first key: %w", err)
	}
	return nil
}

// CreateKey implements the API's call.
func (k *Keys) CreateKey(ctx context.Context, req *airlockv1.CreateKeyRequest) (*airlockv1.Key, error) {
	tenant, err := find(ctx, cmp.Or(req.Tenant, Own), k.DB.TenantGet)
	if err != nil {
		return nil, err
	}
	p := db.APIKeyInsertParams{TenantID: tenant.ID, Operator: req.Operator, Name: req.Name}
	if req.Ttl != nil {
		p.ExpireTime = new(time.Now().Add(req.Ttl.AsDuration()))
	}
	return issue(ctx, k.DB, req, p, func(q *db.Queries) error {
		count, err := q.APIKeyCount(ctx, p.TenantID)
		if err != nil {
			return err
		}
		if count >= maxKeys {
			return apierr.LimitReached.New("tenant %s has %d keys already; revoke one first", p.TenantID, maxKeys)
		}
		return nil
	})
}

// ListKeys implements the API's call.
func (k *Keys) ListKeys(ctx context.Context, req *airlockv1.ListKeysRequest) (*airlockv1.ListKeysResponse, error) {
	after, err := paging.ParseToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	var tenant db.Tenant
	if req.Tenant != "" {
		if tenant, err = find(ctx, req.Tenant, k.DB.TenantGet); err != nil {
			return nil, err
		}
	}
	size := paging.Size(req.PageSize)
	rows, err := k.DB.APIKeyList(ctx, db.APIKeyListParams{TenantID: tenant.ID, After: after, PageSize: size + 1})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListKeysResponse)
	rows, resp.NextPageToken = paging.Cut(rows, size, func(last db.ApiKey) string { return paging.Token(last.Seq) })
	for _, row := range rows {
		resp.Keys = append(resp.Keys, describeKey(row))
	}
	return resp, nil
}

// RevokeKey implements the API's call.
func (k *Keys) RevokeKey(ctx context.Context, req *airlockv1.RevokeKeyRequest) (*airlockv1.Key, error) {
	resp := new(airlockv1.Key)
	return resp, k.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) { return revoke(ctx, q, req.Id) })
}

// revoke takes a key's id or its secret.
func revoke(ctx context.Context, q *db.Queries, name string) (*airlockv1.Key, error) {
	// Revocations take turns, so that two cannot remove the last operator's keys between them.
	if err := q.KeyEpochLock(ctx); err != nil {
		return nil, err
	}
	row, err := q.APIKeyRevoke(ctx, db.APIKeyRevokeParams{ID: database.Storable(name), Sha256: hashOf(name)})
	missing := errors.Is(err, pgx.ErrNoRows)
	if err != nil && !missing {
		return nil, err
	}
	ownToken := row.SandboxID != "" && row.TenantID == callerTenant(ctx)
	if !ownToken && !IsOperator(ctx) {
		return nil, apierr.Forbidden.New("that is none of your tenant's tokens; revoking anything else needs an operator's key")
	}
	if missing {
		return nil, apierr.NoKey.New("there is no key with that id; `airlock key ls` lists them")
	}
	if row.Operator && row.ExpireTime == nil {
		anotherLeft, err := q.APIKeyHasLastingOperator(ctx)
		if err != nil {
			return nil, err
		}
		if !anotherLeft {
			return nil, apierr.WrongState.New("this is the last operator's key that does not expire; make another first")
		}
	}
	return describeKey(row), q.KeyEpochAdvance(ctx, db.KeyEpochAdvanceParams{KeyID: row.ID})
}

// issue makes a key or a token. What is stored for a retry holds only a salt, which is
// of no use without the secret of the key that asked.
func issue(
	ctx context.Context, d *database.DB, req proto.Message, p db.APIKeyInsertParams, check func(*db.Queries) error,
) (*airlockv1.Key, error) {
	key := new(airlockv1.Key)
	fingerprint := append(rpcmeta.Fingerprint(req), rpcmeta.Get(ctx, rpcmeta.KeyID)...)
	err := d.OnceByFingerprint(ctx, fingerprint, key, func(q *db.Queries) (proto.Message, error) {
		if err := check(q); err != nil {
			return nil, err
		}
		salt := rand.Text()
		p.ID = database.NewID(keyPrefix)
		p.Sha256 = hashOf(deriveSecret(ctx, salt, p.Port))
		row, err := q.APIKeyInsert(ctx, p)
		if err != nil {
			return nil, err
		}
		made := describeKey(row)
		made.Secret = salt
		return made, nil
	})
	if err != nil {
		return nil, err
	}
	key.Secret = deriveSecret(ctx, key.Secret, p.Port)
	return key, nil
}

// deriveSecret marks a port's token, since only those may be put into a URL.
func deriveSecret(ctx context.Context, salt string, port *int32) string {
	mac := hmac.New(sha256.New, []byte(rpcmeta.Get(ctx, rpcmeta.Seed)))
	mac.Write([]byte(salt))
	prefix := "airlock_"
	if port != nil {
		prefix = ports.TokenPrefix
	}
	return fmt.Sprintf("%s%x", prefix, mac.Sum(nil)[:24])
}

func hashOf(secret string) []byte {
	sum := sha256.Sum256([]byte(secret))
	return sum[:]
}

func describeKey(k db.ApiKey) *airlockv1.Key {
	return &airlockv1.Key{
		Id:         k.ID,
		Name:       k.Name,
		Tenant:     k.TenantID,
		Operator:   k.Operator,
		SandboxId:  k.SandboxID,
		Port:       k.Port,
		CreateTime: timestamppb.New(k.CreateTime),
		ExpireTime: database.Timestamp(k.ExpireTime),
		RevokeTime: database.Timestamp(k.RevokeTime),
	}
}
