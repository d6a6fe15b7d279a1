package broker

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/secret"
)

func (b *broker) SetSourceSecret(
	ctx context.Context, req *airlockv1.SetSourceSecretRequest,
) (*airlockv1.Secret, error) {
	labels, err := secret.CheckSource(req)
	if err != nil {
		return nil, err
	}
	p := db.SourceAddParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), Name: req.Name, Labels: labels}
	resp := new(airlockv1.Secret)
	return resp, b.changeSecret(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		p.Sealed = b.vault.Seal([]byte(req.Value), secret.Label(p.TenantID, p.Name, secret.Source))
		if req.Update {
			return updateSource(ctx, q, p)
		}
		return addSource(ctx, q, p)
	})
}

func addSource(ctx context.Context, q *db.Queries, p db.SourceAddParams) (*airlockv1.Secret, error) {
	row, err := q.SourceAdd(ctx, p)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, apierr.SecretExists.New("there is a secret %q already; update or delete it", p.Name)
	}
	if err != nil {
		return nil, err
	}
	return describe(row), checkCount(ctx, q, p.TenantID)
}

func updateSource(ctx context.Context, q *db.Queries, p db.SourceAddParams) (*airlockv1.Secret, error) {
	row, err := q.SourceUpdate(ctx,
		db.SourceUpdateParams{TenantID: p.TenantID, Name: p.Name, Sealed: p.Sealed, Labels: p.Labels})
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, errNoSource(p.Name)
	}
	return describe(row), err
}

func errNoSource(name string) error {
	return apierr.NoSecret.New("there is no source secret %q; `airlock secret ls` lists them", name)
}

// findSource finds no secret of another kind, since that may go only to its own hosts.
func findSource(ctx context.Context, q *db.Queries, tenant, name string) (db.Secret, error) {
	row, err := q.SourceGet(ctx, db.SourceGetParams{TenantID: tenant, Name: name})
	if errors.Is(err, pgx.ErrNoRows) {
		return row, errNoSource(name)
	}
	return row, err
}

// openReference reads the source for each request, so that its update or deletion holds at once.
func (b *broker) openReference(ctx context.Context, reference db.Secret) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, lookupDeadline)
	defer cancel()
	source, err := findSource(ctx, b.db, reference.TenantID, reference.ValueFrom)
	if apierr.NoSecret.Has(err) {
		return "", refused("the secret %s has been deleted", reference.ValueFrom)
	}
	if err != nil {
		return "", errUnread(err)
	}
	return secret.OpenValue(b.vault, source, secret.Source)
}
