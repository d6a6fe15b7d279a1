package scheduler

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/mtls"
)

func (r *rig) withTwoWorkers() *client.Client {
	api := client.Over(r.dial(r.startScheduler(), mtls.Gateway, "g"))
	r.startWorker("a")
	r.startWorker("b")
	return api
}

// burst makes n creates at once, each with its own key, name, variable, label and, for some, deadline.
func (r *rig) burst(api *client.Client, first, n int) ([]*airlockv1.Sandbox, []error) {
	made, errs := make([]*airlockv1.Sandbox, n), make([]error, n)
	var calls sync.WaitGroup
	for i := range n {
		own := fmt.Sprint("n-", first+i)
		req := &airlockv1.CreateSandboxRequest{
			Name: own, Env: map[string]string{"OWN": own}, Labels: map[string]string{"own": own},
			AutoRestart: true, Ask: true, PublicPorts: []string{"80"}, IdlePause: durationpb.New(time.Hour),
			Egress: &airlockv1.EgressPolicy{Allow: []string{"a.test"}, Deny: []string{"b.test"}},
		}
		if i%2 == 0 {
			req.Ttl = durationpb.New(time.Hour)
		}
		ctx := client.WithIdempotencyKey(r.call(), own)
		calls.Go(func() { made[i], errs[i] = api.CreateSandbox(ctx, req) })
	}
	calls.Wait()
	return made, errs
}

func TestCreatesThatShareAStatementEachGetTheirOwnRow(t *testing.T) {
	t.Parallel()
	const n = 90
	r := newRig(t)
	api := r.withTwoWorkers()
	made, errs := r.burst(api, 0, n)
	again, errsAgain := r.burst(api, 0, n)
	for i, sb := range made {
		noError(t, errs[i])
		noError(t, errsAgain[i])
		own := fmt.Sprint("n-", i)
		if sb.Name != own || sb.Labels["own"] != own || (sb.ExpireTime != nil) != (i%2 == 0) ||
			sb.State != airlockv1.Sandbox_RUNNING || again[i].Id != sb.Id {
			t.Errorf("%s got %v, and its retry %s", own, sb, again[i].Id)
		}
	}
	if statements := r.count("SELECT count(DISTINCT create_time) FROM sandboxes"); statements == n {
		t.Error("no two creates shared a statement")
	}
	for query, want := range map[string]int{
		"SELECT count(*) FROM sandboxes WHERE convert_from(env, 'UTF8')::jsonb ->> 'OWN' = name": n,
		"SELECT sum(used_sandboxes) FROM workers":                                                n,
		"SELECT count(*) FROM events":                                                            n,
		// The first was inserted alone.
		`SELECT count(DISTINCT to_jsonb(s) - '{id,seq,name,env,labels,worker,create_time,expire_time,checkpoint_time}'::text[])
			FROM sandboxes s`: 1,
	} {
		if got := r.count(query); got != want {
			t.Errorf("%s: got %d, want %d", query, got, want)
		}
	}
}

func TestABurstGetsAllOfAQuotaAndNoMore(t *testing.T) {
	t.Parallel()
	const quota = 37
	r := newRig(t)
	api := r.withTwoWorkers()
	succeeds(r.record.Exec(t.Context(), "UPDATE tenants SET max_sandboxes = $1", quota))(t)
	_, errs := r.burst(api, 0, 2*quota)
	answered := 0
	for _, err := range errs {
		if err == nil {
			answered++
		} else if !apierr.OverQuota.Has(err) {
			t.Errorf("a create gave %v", err)
		}
	}
	if rows := r.count("SELECT count(*) FROM sandboxes"); answered != quota || rows != quota {
		t.Errorf("%d were answered and %d recorded, want %d", answered, rows, quota)
	}
}

func TestACreateThatWaitsForALockHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	api := r.withTwoWorkers()
	unlock := r.lock("INSERT INTO idempotency_keys (tenant_id, key, fingerprint) VALUES ('default', 'n-0', '')")
	stuck := make(chan []error)
	go func() {
		_, errs := r.burst(api, 0, 1)
		stuck <- errs
	}()
	r.awaitCount(countWaiting, 1)
	_, errs := r.burst(api, 1, 1)
	noError(t, errs[0])
	unlock()
	noError(t, (<-stuck)[0])
}
