package broker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/secret"
)

const (
	maxSecrets  = 10_000
	maxPageSize = 100
)

func describe(s db.Secret) *airlockv1.Secret {
	d := &airlockv1.Secret{
		Name:            s.Name,
		Kind:            airlockv1.Secret_Kind(airlockv1.Secret_Kind_value[strings.ToUpper(s.Kind)]),
		Hosts:           s.Hosts,
		Header:          s.Header,
		ReplaceIn:       s.ReplaceIn,
		Query:           s.Query,
		TokenUrl:        s.TokenUrl,
		UncheckedRanges: s.UncheckedRanges,
		Transient:       s.Transient,
		Problem:         s.TokenProblem,
		Placeholder:     credential.Placeholder(s.Name),
		UpdateTime:      timestamppb.New(s.UpdateTime),
		ValueFrom:       s.ValueFrom,
	}
	if s.Kind == secret.Source {
		d.Version = s.Version
		d.CreateTime = timestamppb.New(*cmp.Or(s.CreateTime, &s.UpdateTime))
		_ = json.Unmarshal(s.Labels, &d.Labels) // We wrote them.
	}
	return d
}

// checkCount follows the write that may have added a secret.
func checkCount(ctx context.Context, q *db.Queries, tenant string) error {
	n, err := q.SecretCount(ctx, tenant)
	if err == nil && n > maxSecrets {
		return apierr.LimitReached.New("there are %d secrets already; delete one first", maxSecrets)
	}
	return err
}

func errNoSecret(name string) error {
	return apierr.NoSecret.New("there is no secret %q; `airlock secret ls` lists them", name)
}

func (b *broker) SetSecret(ctx context.Context, req *airlockv1.SetSecretRequest) (*airlockv1.Secret, error) {
	p, plain, err := secret.Check(ctx, b.dialer, req)
	if err != nil {
		return nil, err
	}
	p.TenantID = rpcmeta.Get(ctx, rpcmeta.Tenant)
	resp := new(airlockv1.Secret)
	return resp, b.changeSecret(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if p.Kind == secret.Reference {
			if _, err := findSource(ctx, q, p.TenantID, p.ValueFrom); err != nil {
				return nil, err
			}
		}
		row, err := secret.Store(ctx, q, b.vault, p, plain, req.Oauth2)
		if err != nil {
			return nil, err
		}
		return describe(row), checkCount(ctx, q, p.TenantID)
	})
}

func (b *broker) GetSecret(ctx context.Context, req *airlockv1.GetSecretRequest) (*airlockv1.Secret, error) {
	row, err := b.db.SecretGet(ctx, db.SecretGetParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), Name: req.Name})
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, errNoSecret(req.Name)
	}
	return describe(row), err
}

func (b *broker) ListSecrets(ctx context.Context, req *airlockv1.ListSecretsRequest) (*airlockv1.ListSecretsResponse, error) {
	size := min(cmp.Or(req.PageSize, maxPageSize), maxPageSize)
	rows, err := b.db.SecretList(ctx, db.SecretListParams{
		TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), Prefix: req.NamePrefix, After: req.PageToken, PageSize: size + 1,
	})
	resp := new(airlockv1.ListSecretsResponse)
	if len(rows) > int(size) {
		rows, resp.NextPageToken = rows[:size], rows[size-1].Name
	}
	for _, row := range rows {
		resp.Secrets = append(resp.Secrets, describe(row))
	}
	return resp, err
}

func (b *broker) DeleteSecret(ctx context.Context, req *airlockv1.DeleteSecretRequest) (*emptypb.Empty, error) {
	resp, tenant := new(emptypb.Empty), rpcmeta.Get(ctx, rpcmeta.Tenant)
	return resp, b.changeSecret(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if n, err := q.SecretDelete(ctx, db.SecretDeleteParams{TenantID: tenant, Name: req.Name}); err != nil || n == 0 {
			return nil, cmp.Or(err, errNoSecret(req.Name))
		}
		return &emptypb.Empty{}, nil
	})
}
