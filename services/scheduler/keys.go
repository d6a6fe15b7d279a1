package scheduler

import (
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/ports"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const maxKeys = 1000

func (s *scheduler) Authenticate(ctx context.Context, req *fleetv1.AuthenticateRequest) (*fleetv1.AuthenticateResponse, error) {
	if req.PublicSandboxId != "" {
		return s.admitPublic(ctx, req.PublicSandboxId)
	}
	key, err := s.db.APIKeyGet(ctx, req.KeySha256)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, apierr.Unauthenticated.New("the API key is not valid, or has been revoked; on the stack's machine, `airlock env` prints its first")
	}
	resp := &fleetv1.AuthenticateResponse{Tenant: key.TenantID, Operator: key.Operator, KeyId: key.ID, SandboxId: scopeOf(key.SandboxID, key.Port), ExpireTime: timestamp(key.ExpireTime)}
	if key.MaxRequestsPerSecond != nil {
		resp.RequestsPerSecond = *key.MaxRequestsPerSecond
	}
	return resp, err
}

func (s *scheduler) GetKeyEpoch(ctx context.Context, _ *fleetv1.GetKeyEpochRequest) (*fleetv1.GetKeyEpochResponse, error) {
	epoch, err := s.db.KeyEpochGet(ctx)
	return &fleetv1.GetKeyEpochResponse{Epoch: epoch}, err
}

func (s *scheduler) addFirstKey(ctx context.Context, sha256Hex string) error {
	if sha256Hex == "" {
		return nil
	}
	sum, err := hex.DecodeString(sha256Hex)
	if err != nil || len(sum) != sha256.Size {
		return errors.New("AIRLOCK_FIRST_KEY_SHA256: want 64 hex digits")
	}
	if err := s.db.APIKeyAddOperator(ctx, sum); err != nil {
		return fmt.Errorf("store the first key: %w", err)
	}
	return nil
}

func timestamp(t *time.Time) *timestamppb.Timestamp {
	if t == nil {
		return nil
	}
	return timestamppb.New(*t)
}

func describeKey(k db.ApiKey) *airlockv1.Key {
	return &airlockv1.Key{
		Id: k.ID, Name: k.Name, Tenant: k.TenantID, Operator: k.Operator, SandboxId: k.SandboxID, Port: k.Port,
		CreateTime: timestamppb.New(k.CreateTime), ExpireTime: timestamp(k.ExpireTime), RevokeTime: timestamp(k.RevokeTime),
	}
}

func newKeyID() string { return "key-" + strings.ToLower(rand.Text()[:idLength]) }

func sumOf(secret string) []byte {
	sum := sha256.Sum256([]byte(secret))
	return sum[:]
}

// deriveSecret marks a port's token, since only those may be put into a URL.
func deriveSecret(ctx context.Context, salt string, port *int32) string {
	mac := hmac.New(sha256.New, []byte(rpcmeta.Get(ctx, rpcmeta.Seed)))
	if mac.Write([]byte(salt)); port != nil {
		return fmt.Sprintf("%s%x", ports.TokenPrefix, mac.Sum(nil)[:24])
	}
	return fmt.Sprintf("airlock_%x", mac.Sum(nil)[:24])
}

// issue makes a key. What is stored for a retry holds only a salt, which is of no
// use without the secret of the key that asked.
func (s *scheduler) issue(ctx context.Context, req proto.Message, p db.APIKeyInsertParams, check func(*db.Queries) error) (*airlockv1.Key, error) {
	key, fingerprint := new(airlockv1.Key), append(rpcmeta.Fingerprint(req), rpcmeta.Get(ctx, rpcmeta.KeyID)...)
	err := record.Once(ctx, s.postgres, fingerprint, key, func(tx pgx.Tx) (proto.Message, error) {
		q, salt := s.db.WithTx(tx), rand.Text()
		if err := check(q); err != nil {
			return nil, err
		}
		p.ID, p.Sha256 = newKeyID(), sumOf(deriveSecret(ctx, salt, p.Port))
		row, err := q.APIKeyInsert(ctx, p)
		made := describeKey(row)
		made.Secret = salt
		return made, err
	})
	key.Secret = deriveSecret(ctx, key.Secret, p.Port)
	return key, err
}

func (s *scheduler) CreateKey(ctx context.Context, req *airlockv1.CreateKeyRequest) (*airlockv1.Key, error) {
	tenant, err := findTenant(ctx, cmp.Or(req.Tenant, ownTenant), s.db.TenantGet)
	if err != nil {
		return nil, err
	}
	p := db.APIKeyInsertParams{TenantID: tenant.ID, Operator: req.Operator, Name: req.Name}
	if req.Ttl != nil {
		p.ExpireTime = new(time.Now().Add(req.Ttl.AsDuration()))
	}
	return s.issue(ctx, req, p, func(q *db.Queries) error {
		if n, err := q.APIKeyCount(ctx, db.APIKeyCountParams{TenantID: p.TenantID}); err != nil || n >= maxKeys {
			return cmp.Or(err, apierr.LimitReached.New("tenant %s has %d keys already; revoke one first", p.TenantID, maxKeys))
		}
		return nil
	})
}

func (s *scheduler) ListKeys(ctx context.Context, req *airlockv1.ListKeysRequest) (*airlockv1.ListKeysResponse, error) {
	var tenant db.Tenant
	after, err := parsePageToken(req.PageToken)
	if err == nil && req.Tenant != "" {
		tenant, err = findTenant(ctx, req.Tenant, s.db.TenantGet)
	}
	if err != nil {
		return nil, err
	}
	size := pageSize(req.PageSize)
	rows, err := s.db.APIKeyList(ctx, db.APIKeyListParams{TenantID: tenant.ID, After: after, PageSize: size + 1})
	resp := new(airlockv1.ListKeysResponse)
	if len(rows) > int(size) {
		rows, resp.NextPageToken = rows[:size], strconv.FormatInt(rows[size-1].Seq, 10)
	}
	for _, row := range rows {
		resp.Keys = append(resp.Keys, describeKey(row))
	}
	return resp, err
}

func (s *scheduler) RevokeKey(ctx context.Context, req *airlockv1.RevokeKeyRequest) (*airlockv1.Key, error) {
	resp := new(airlockv1.Key)
	return resp, s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		// This also makes revocations take turns.
		if err := q.KeyEpochAdvance(ctx); err != nil {
			return nil, err
		}
		row, err := q.APIKeyRevoke(ctx, db.APIKeyRevokeParams{ID: storable(req.Id), Sha256: sumOf(req.Id)})
		missing, ownToken := errors.Is(err, pgx.ErrNoRows), row.SandboxID != "" && row.TenantID == rpcmeta.Get(ctx, rpcmeta.Tenant)
		if (err == nil || missing) && !ownToken && rpcmeta.Get(ctx, rpcmeta.Operator) == "" {
			return nil, apierr.Forbidden.New("that is none of your tenant's tokens; revoking anything else needs an operator's key")
		}
		if missing {
			return nil, apierr.NoKey.New("there is no key with that id; `airlock key ls` lists them")
		}
		if err != nil || !row.Operator || row.ExpireTime != nil {
			return describeKey(row), err
		}
		if left, err := q.APIKeyHasLastingOperator(ctx); !left {
			return nil, cmp.Or(err, apierr.WrongState.New("this is the last operator's key that does not expire; make another first"))
		}
		return describeKey(row), nil
	})
}
