package secret

import (
	"context"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/vault"
)

// Store seals and writes what Check has returned, in q's transaction. oauth2 is the request's, if it has that.
func Store(
	ctx context.Context, q *db.Queries, v *vault.Vault, row db.SecretSetParams, plain []byte, oauth2 *airlockv1.OAuth2Credentials,
) (db.Secret, error) {
	before, err := q.SecretLock(ctx, db.SecretLockParams{TenantID: row.TenantID, Name: row.Name})
	if err != nil {
		return db.Secret{}, err
	}
	row.Sealed = v.Seal(plain, Label(row.TenantID, row.Name, row.Kind))
	stored, err := q.SecretSet(ctx, row)
	if err != nil {
		return stored, err
	}
	// A provider that rotates refresh tokens has ended the one in the request, so the stored one must stay.
	if len(before) == 0 && oauth2 == nil || len(before) > 0 && sameGrant(v, before[0], oauth2) {
		return stored, nil
	}
	stored.TokenProblem = ""
	return stored, q.TokenForget(ctx, db.TokenForgetParams{TenantID: row.TenantID, Name: row.Name})
}

func sameGrant(v *vault.Vault, before db.Secret, now *airlockv1.OAuth2Credentials) bool {
	old := new(airlockv1.OAuth2Credentials)
	if now.GetRefreshToken() == "" || OpenCredentials(v, before, old) != nil {
		return false
	}
	return old.TokenUrl == now.TokenUrl && old.ClientId == now.ClientId && old.RefreshToken == now.RefreshToken
}
