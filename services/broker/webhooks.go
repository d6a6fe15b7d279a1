package broker

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/webhooks"
)

// maxWebhooks is for a tenant.
const maxWebhooks = 16

func describeWebhook(row db.Webhook) *airlockv1.Webhook {
	return &airlockv1.Webhook{
		Id:         row.ID,
		Url:        row.Url,
		Events:     row.Events,
		CreateTime: timestamppb.New(row.CreateTime),
		Dropped:    row.Dropped,
		Problem:    row.Problem,
	}
}

func errNoWebhook(id string) error {
	return apierr.NoWebhook.New("there is no webhook %q; `airlock webhook ls` lists them", id)
}

func (b *broker) CreateWebhook(ctx context.Context, req *airlockv1.CreateWebhookRequest) (*airlockv1.Webhook, error) {
	u, err := b.dialer.CheckURL(ctx, strings.TrimSpace(req.Url))
	if err != nil {
		return nil, apierr.Invalid.New("url: %v", err)
	}
	events, err := webhooks.NormalizeTypes(req.Events)
	if err != nil {
		return nil, err
	}
	p := db.WebhookInsertParams{
		ID:       "hook-" + strings.ToLower(rand.Text()[:20]),
		TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant),
		Url:      u.String(),
		Events:   events,
	}
	resp := new(airlockv1.Webhook)
	err = b.changeSecret(ctx, req, resp, func(q *db.Queries) (proto.Message, error) { return b.addWebhook(ctx, q, p) })
	if err != nil {
		return nil, err
	}
	// The secret is added only now, since the answer that is kept for a retry is not sealed.
	row, err := b.db.WebhookGet(ctx, db.WebhookGetParams{ID: resp.Id, TenantID: p.TenantID})
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, errNoWebhook(resp.Id)
	}
	if err != nil {
		return nil, err
	}
	secret, err := b.vault.Unseal(row.Sealed, webhooks.Label(row.ID))
	resp.Secret = string(secret)
	return resp, err
}

func (b *broker) addWebhook(ctx context.Context, q *db.Queries, p db.WebhookInsertParams) (*airlockv1.Webhook, error) {
	if err := q.WebhookLockTenant(ctx, p.TenantID); err != nil {
		return nil, err
	}
	count, err := q.WebhookCount(ctx, p.TenantID)
	if err != nil {
		return nil, err
	}
	if count >= maxWebhooks {
		return nil, apierr.LimitReached.New("there are %d webhooks already; delete one first", maxWebhooks)
	}
	p.Sealed = b.vault.Seal([]byte(webhooks.NewSecret()), webhooks.Label(p.ID))
	row, err := q.WebhookInsert(ctx, p)
	return describeWebhook(row), err
}

func (b *broker) ListWebhooks(ctx context.Context, req *airlockv1.ListWebhooksRequest) (*airlockv1.ListWebhooksResponse, error) {
	size := min(cmp.Or(req.PageSize, maxWebhooks), maxWebhooks)
	after, _ := strconv.ParseInt(req.PageToken, 10, 64) // The gateway has checked its form.
	rows, err := b.db.WebhookList(ctx, db.WebhookListParams{
		TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), After: after, PageSize: size + 1,
	})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListWebhooksResponse)
	if len(rows) > int(size) {
		rows = rows[:size]
		resp.NextPageToken = strconv.FormatInt(rows[size-1].Webhook.Seq, 10)
	}
	for _, row := range rows {
		hook := describeWebhook(row.Webhook)
		hook.Pending = row.Pending
		resp.Webhooks = append(resp.Webhooks, hook)
	}
	return resp, nil
}

func (b *broker) DeleteWebhook(ctx context.Context, req *airlockv1.DeleteWebhookRequest) (*emptypb.Empty, error) {
	resp := new(emptypb.Empty)
	return resp, b.changeSecret(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		deleted, err := q.WebhookDelete(ctx, db.WebhookDeleteParams{ID: req.Id, TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant)})
		if err == nil && deleted == 0 {
			return nil, errNoWebhook(req.Id)
		}
		return new(emptypb.Empty), err
	})
}
