package webhooks

import (
	"fmt"
	"testing"
	"time"

	"github.com/airlock/airlock/services/broker/internal/brokertest"
	"github.com/airlock/airlock/services/broker/internal/db"
)

func TestQueuesAreBounded(t *testing.T) {
	rig, ctx := brokertest.New(t), t.Context()
	brokertest.Must(rig.Postgres.Exec(ctx, `
		INSERT INTO webhooks (id, tenant_id, url, events, sealed) SELECT unnest(ARRAY['full', 'old', 'fine']), 'default', '', '{}', '';
		INSERT INTO deliveries (webhook_id, event_id, payload) SELECT 'full', n, repeat('x', 744) FROM generate_series(1, 30) n;
		INSERT INTO deliveries (webhook_id, event_id, payload, create_time)
		VALUES ('old', '', '', 'epoch'), ('old', '', '', now()), ('fine', '', '', now()), ('deleted', '', '', now())`))(t)
	q := db.New(rig.Postgres)
	brokertest.Must(0, q.DeliveryPrune(ctx, db.DeliveryPruneParams{KeptBytes: 10_000, Before: time.Now().Add(-maxAge)}))(t)
	var got string
	for _, row := range brokertest.Must(q.WebhookList(ctx, db.WebhookListParams{TenantID: "default", PageSize: 10}))(t) {
		got += fmt.Sprintf("%s has %d and lost %d; ", row.Webhook.ID, row.Pending, row.Webhook.Dropped)
	}
	var left, oldest int
	brokertest.Must(0, rig.Postgres.QueryRow(ctx, "SELECT count(*), min(nullif(event_id, '')::int) FROM deliveries").Scan(&left, &oldest))(t)
	got += fmt.Sprint(left, " are left, from number ", oldest)
	if want := "full has 10 and lost 20; old has 1 and lost 1; fine has 1 and lost 0; 12 are left, from number 21"; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}
