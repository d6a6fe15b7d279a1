package broker

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/broker/internal/db"
)

const (
	// A shorter value would be found, and starred, all over honest answers.
	minValueBytes = 8
	maxValueBytes = 8192
	maxSecrets    = 10_000
	maxPageSize   = 100
)

func secretLabel(tenant, name string) string { return fmt.Sprintf("the secret %q of %q", name, tenant) }

func describe(s db.Secret) *airlockv1.Secret {
	return &airlockv1.Secret{
		Name: s.Name, Hosts: s.Hosts, Header: s.Header, ReplaceIn: s.ReplaceIn, Transient: s.Transient,
		Placeholder: credential.Placeholder(s.Name), UpdateTime: timestamppb.New(s.UpdateTime),
	}
}

func printable(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' })
}

// headerName refuses those that steer the request, or that HTTP itself owns.
func headerName(text string) (string, error) {
	name := http.CanonicalHeaderKey(strings.TrimSpace(text))
	owned := []string{"Host", "Connection", "Upgrade", "Te", "Trailer", "Transfer-Encoding", "Content-Length", "Accept-Encoding", "Range"}
	if !httpguts.ValidHeaderFieldName(name) || slices.Contains(owned, name) || strings.HasPrefix(name, "Airlock-") {
		return "", apierr.Invalid.New("%q is not a header that can carry a secret", text)
	}
	return name, nil
}

// checkSecret never quotes the value, nor a header rule, into which one may have been pasted.
func checkSecret(req *airlockv1.SetSecretRequest) (p db.SecretSetParams, err error) {
	plain := req.Value == "" && strings.Contains(req.Header, ":") && !strings.Contains(req.Header, "{}") && len(req.ReplaceIn) == 0
	if n := len(req.Value); n < minValueBytes && !plain || n > maxValueBytes || !printable(req.Value) || strings.TrimSpace(req.Value) != req.Value {
		return p, apierr.Invalid.New("value: want %d to %d characters of printable ASCII on one line, with no space at either end", minValueBytes, maxValueBytes)
	}
	scope, err := policy.ParseScope(req.Hosts)
	if err != nil {
		return p, apierr.Invalid.New("hosts: %v", err)
	}
	p = db.SecretSetParams{Name: req.Name, Hosts: policy.Spell(scope), ReplaceIn: []string{}, Transient: req.Transient}
	if req.Header != "" {
		name, text, _ := strings.Cut(req.Header, ":")
		if !printable(text) || !plain && (!strings.Contains(text, "{}") || strings.Contains(req.Header, req.Value)) {
			return p, apierr.Invalid.New("header: write it as `Name: text {}`, with {} where the value goes")
		}
		if name, err = headerName(name); err != nil {
			return p, err
		}
		p.Header = name + ": " + strings.TrimSpace(text)
	}
	for _, text := range req.ReplaceIn {
		name, err := headerName(text)
		if err != nil {
			return p, err
		}
		p.ReplaceIn = append(p.ReplaceIn, name)
	}
	return p, nil
}

func (b *broker) SetSecret(ctx context.Context, req *airlockv1.SetSecretRequest) (*airlockv1.Secret, error) {
	p, err := checkSecret(req)
	if err != nil {
		return nil, err
	}
	p.TenantID = rpcmeta.Get(ctx, rpcmeta.Tenant)
	resp := new(airlockv1.Secret)
	return resp, b.changeSecret(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		p.Sealed = b.vault.Seal([]byte(req.Value), secretLabel(p.TenantID, p.Name))
		row, err := q.SecretSet(ctx, p)
		if err != nil {
			return nil, err
		}
		if n, err := q.SecretCount(ctx, p.TenantID); err != nil || n > maxSecrets {
			return nil, cmp.Or(err, apierr.LimitReached.New("there are %d secrets already; delete one first", maxSecrets))
		}
		return describe(row), nil
	})
}

func (b *broker) ListSecrets(ctx context.Context, req *airlockv1.ListSecretsRequest) (*airlockv1.ListSecretsResponse, error) {
	size := min(cmp.Or(req.PageSize, maxPageSize), maxPageSize)
	rows, err := b.db.SecretList(ctx, db.SecretListParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), After: req.PageToken, PageSize: size + 1})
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
			return nil, cmp.Or(err, apierr.NoSecret.New("there is no secret %q; `airlock secret ls` lists them", req.Name))
		}
		return &emptypb.Empty{}, nil
	})
}

func (b *broker) RotateMasterKey(ctx context.Context, req *airlockv1.RotateMasterKeyRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	return resp, b.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		secrets, err1 := q.SecretListAll(ctx)
		roots, err2 := q.AuthorityList(ctx)
		err := cmp.Or(err1, err2, q.AuthorityPrune(ctx))
		if err == nil {
			err = b.vault.Rotate()
		}
		for i := 0; i < len(secrets) && err == nil; i++ {
			s := db.SecretResealParams{TenantID: secrets[i].TenantID, Name: secrets[i].Name}
			if s.Sealed, err = b.vault.Reseal(secrets[i].Sealed, secretLabel(s.TenantID, s.Name)); err == nil {
				err = q.SecretReseal(ctx, s)
			}
		}
		for i := 0; i < len(roots) && err == nil; i++ {
			r := db.AuthorityResealParams{ID: roots[i].ID}
			if r.Sealed, err = b.vault.Reseal(roots[i].Sealed, rootLabel); err == nil {
				err = q.AuthorityReseal(ctx, r)
			}
		}
		if err == nil {
			err = b.resealSnapshotKeys(ctx, q)
		}
		return &emptypb.Empty{}, err
	})
}
