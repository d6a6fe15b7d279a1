package controlplane

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

type event struct {
	Type string
	Data struct {
		SandboxID string `json:"sandbox_id"`
		Number    int
		Labels    map[string]string
	}
}

// receiver is a webhook's server, which checks signatures as its users would.
type receiver struct {
	*airlockv1.Webhook
	// status is what it answers. With 0 it never does.
	status   atomic.Int32
	attempts atomic.Int32

	mu     sync.Mutex
	events map[string]event
}

func (p *plane) addReceiver(status int32, types ...string) *receiver {
	r := &receiver{events: map[string]event{}}
	r.status.Store(status)
	r.mu.Lock()
	defer r.mu.Unlock()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		status := int(r.status.Load())
		r.attempts.Add(1)
		if status == 0 {
			select {
			case <-req.Context().Done():
			case <-p.t.Context().Done():
			}
			panic(http.ErrAbortHandler)
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		var e event
		verifier, _ := standardwebhooks.NewWebhook(r.Secret)
		if err := verifier.Verify(body, req.Header); err != nil || json.Unmarshal(body, &e) != nil {
			p.t.Errorf("%s: %v", body, err)
		}
		if w.WriteHeader(status); status == http.StatusOK {
			r.events[req.Header.Get("Webhook-Id")] = e
		}
	}))
	p.t.Cleanup(server.Close)
	r.Webhook = must(p.api.CreateWebhook(p.t.Context(), &airlockv1.CreateWebhookRequest{Url: server.URL, Events: types}))(p.t)
	return r
}

// await returns the types of its events, in the order in which they happened.
func (r *receiver) await(t *testing.T, n int) (types []string) {
	t.Helper()
	var all []event
	until(t, fmt.Sprint(n, " events have come"), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		all = slices.Collect(maps.Values(r.events))
		return len(all) >= n
	})
	slices.SortFunc(all, func(a, b event) int { return a.Data.Number - b.Data.Number })
	for _, e := range all {
		types = append(types, e.Type)
	}
	return types
}

func (p *plane) webhook(id string) *airlockv1.Webhook {
	all := must(p.api.ListWebhooks(p.t.Context(), &airlockv1.ListWebhooksRequest{}))(p.t).Webhooks
	return all[slices.IndexFunc(all, func(w *airlockv1.Webhook) bool { return w.Id == id })]
}

func TestWebhooks(t *testing.T) {
	p := startPlane(t, 2, "AIRLOCK_EGRESS_ALLOW_PRIVATE=127.0.0.1")
	ctx := t.Context()
	silent, failing := p.addReceiver(0), p.addReceiver(http.StatusInternalServerError, "sandbox.*")
	all, some := p.addReceiver(http.StatusOK), p.addReceiver(http.StatusOK, " Sandbox.Deleted", "build.*")

	id := p.create(&airlockv1.CreateSandboxRequest{Labels: map[string]string{"note": `"<\>`}})
	until(t, "the silent receiver has been called", func() bool { return silent.attempts.Load() > 0 })
	must(p.api.PauseSandbox(ctx, &airlockv1.PauseSandboxRequest{Id: id}))(t)
	p.resume(id)
	p.suspend(id)
	p.resume(id)
	must(p.api.PauseSandbox(ctx, &airlockv1.PauseSandboxRequest{Id: id}))(t)
	must(p.api.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: id}))(t)
	var want []string
	for _, e := range must(p.api.ListEvents(ctx, &airlockv1.ListEventsRequest{SandboxId: id}))(t).Events {
		want = append(want, "sandbox."+strings.ToLower(e.Kind.String()))
	}
	equal(t, "the events", fmt.Sprint(all.await(t, 7)), fmt.Sprint(want))
	equal(t, "those of one type", fmt.Sprint(some.await(t, 1)), "[sandbox.deleted]")
	for _, e := range some.events {
		equal(t, "an event's data", e.Data.SandboxID+e.Data.Labels["note"], id+`"<\>`)
	}

	build := must(p.api.CreateBuild(ctx, &airlockv1.CreateBuildRequest{Name: "app",
		Source: &airlockv1.CreateBuildRequest_Image_{Image: &airlockv1.CreateBuildRequest_Image{Reference: "registry.test/app"}}}))(t)
	must(p.api.CancelBuild(ctx, &airlockv1.CancelBuildRequest{Id: build.Id}))(t)
	equal(t, "a build's event", some.await(t, 2)[0], "build.cancelled")

	// What is owed outlasts the brokers, and a new master key.
	until(t, "the failure shows", func() bool { return p.webhook(failing.Id).Problem == "it answered 500" })
	listed := p.webhook(failing.Id)
	equal(t, "what is owed, and its secret", fmt.Sprint(listed.Pending, listed.Secret), "7")
	must(p.api.RotateMasterKey(ctx, &airlockv1.RotateMasterKeyRequest{}))(t)
	p.kill("broker-1")
	p.fleet.Parts["broker-2"].Stop(syscall.SIGTERM)
	failing.status.Store(http.StatusOK)
	p.start("broker-1")
	equal(t, "after the restart", fmt.Sprint(failing.await(t, 7)), fmt.Sprint(want))

	must(p.api.DeleteWebhook(ctx, &airlockv1.DeleteWebhookRequest{Id: silent.Id}))(t)
	p.exec("SELECT queue_event('default', 'approval.requested', '{}') FROM generate_series(1, 2000)")
	equal(t, "a burst", len(all.await(t, 2008)), 2008)

	for url, words := range map[string]string{
		"http://127.0.0.2/": "private", "ftp://a.test": "want a URL", "https://u:p@a.test": "password", "a.test": "want a URL",
	} {
		_, err := p.api.CreateWebhook(ctx, &airlockv1.CreateWebhookRequest{Url: url})
		equal(t, url, apierr.Invalid.Has(err) && strings.Contains(err.Error(), words), true)
	}
	_, err := p.api.CreateWebhook(ctx, &airlockv1.CreateWebhookRequest{Url: all.Url, Events: []string{"sandbox.born"}})
	equal(t, "an unknown type", apierr.Invalid.Has(err), true)

	retried, req := client.WithIdempotencyKey(ctx, "hook"), &airlockv1.CreateWebhookRequest{Url: all.Url}
	first, second := must(p.api.CreateWebhook(retried, req))(t), must(p.api.CreateWebhook(retried, req))(t)
	equal(t, "a retry's secret", second.Secret, first.Secret)
	equal(t, "secrets in the clear", p.count("SELECT count(*) FROM idempotency_keys WHERE position('whsec_' IN response) > 0"), 0)
}
