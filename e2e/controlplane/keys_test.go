package controlplane

import (
	"fmt"
	"net/http"
	"testing"

	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

// holder has a key or a token, and calls through one gateway.
type holder struct {
	*client.Client
	t  *testing.T
	id string
}

// use has a gateway remember a key.
func (p *plane) use(gateway string, key *airlockv1.Key) holder {
	h := holder{must(client.New("http://"+p.fleet.Parts[gateway].Address, key.Secret))(p.t), p.t, key.Id}
	p.t.Cleanup(func() { h.Close() })
	until(p.t, "a new key is admitted", h.admitted)
	return h
}

func (h holder) call() error {
	_, err := h.ListSandboxes(h.t.Context(), &airlockv1.ListSandboxesRequest{})
	return err
}

func (h holder) admitted() bool {
	err := h.call()
	return err == nil || apierr.Forbidden.Has(err)
}

func (h holder) refused() bool { return apierr.Unauthenticated.Has(h.call()) }

func (h holder) newToken(sandbox string) *airlockv1.Key {
	return must(h.CreateToken(h.t.Context(), &airlockv1.CreateTokenRequest{SandboxId: sandbox}))(h.t)
}

func (p *plane) newKey(tenant string) *airlockv1.Key {
	return must(p.api.CreateKey(p.t.Context(), &airlockv1.CreateKeyRequest{Tenant: tenant, Name: "test"}))(p.t)
}

func (p *plane) revoke(id string) {
	must(p.api.RevokeKey(p.t.Context(), &airlockv1.RevokeKeyRequest{Id: id}))(p.t)
}

// rememberedKey is revoked unannounced, so it is admitted until its gateway asks about it again.
func (p *plane) rememberedKey(gateway, tenant string) holder {
	h := p.use(gateway, p.newKey(tenant))
	p.exec("UPDATE api_keys SET revoke_time = now() WHERE id = $1", h.id)
	return h
}

// awaitCatchUp returns once a gateway has heard of all changes so far.
func (p *plane) awaitCatchUp(gateway string) {
	h := p.use(gateway, p.newKey("default"))
	p.revoke(h.id)
	until(p.t, "a revoked key is refused", h.refused)
}

func TestAChangeDropsOnlyTheKeysThatItConcerns(t *testing.T) {
	p := startPlane(t, 2)
	must(p.api.CreateTenant(t.Context(), &airlockv1.CreateTenantRequest{Tenant: &airlockv1.Tenant{Id: "other"}}))(t)
	for _, gateway := range []string{"gateway-1", "gateway-2"} {
		p.awaitCatchUp(gateway)
		bystander := p.rememberedKey(gateway, "default")
		wantKept := func(after string) {
			p.awaitCatchUp(gateway)
			equal(t, "a bystander is remembered after "+after, bystander.admitted(), true)
		}
		sandbox := p.create(&airlockv1.CreateSandboxRequest{PublicPorts: []string{"80"}})
		maker := p.use(gateway, p.newKey("default"))
		for range 20 {
			p.revoke(maker.newToken(sandbox).Id)
		}
		wantKept("tokens were revoked")

		token := p.use(gateway, maker.newToken(sandbox))
		p.revoke(maker.id)
		wantKept("a key was revoked")
		equal(t, "the key is refused", maker.refused(), true)
		equal(t, "its token is refused", token.refused(), true)

		limited := p.rememberedKey(gateway, "other")
		must(p.api.UpdateTenant(t.Context(), &airlockv1.UpdateTenantRequest{
			Id:         "other",
			Tenant:     &airlockv1.Tenant{Quota: &airlockv1.Quota{RequestsPerSecond: new(int32(1000))}},
			UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"quota"}},
		}))(t)
		wantKept("another tenant's rate changed")
		equal(t, "that tenant's key was asked about", limited.refused(), true)

		p.suspend(sandbox)
		check(t, p.update(sandbox, &airlockv1.Sandbox{WakeOnUse: new(false)}, "wake_on_use"))
		equal(t, "a public port is closed", p.portIsClosed(gateway, sandbox), false)
		check(t, p.update(sandbox, &airlockv1.Sandbox{}, "public_ports"))
		wantKept("a port was closed")
		equal(t, "that port is closed", p.portIsClosed(gateway, sandbox), true)
	}
}

func (p *plane) portIsClosed(gateway, sandbox string) bool {
	req := must(http.NewRequestWithContext(p.t.Context(), "GET", "http://"+p.fleet.Parts[gateway].Address, nil))(p.t)
	req.Host = fmt.Sprintf("80-%s.localhost", sandbox)
	resp := must(http.DefaultClient.Do(req))(p.t)
	resp.Body.Close()
	return resp.StatusCode == http.StatusForbidden
}

func TestARestoreDropsAllKeys(t *testing.T) {
	p := startPlane(t, 1)
	check(t, p.fleet.Postgres.Backup(t.Context()))
	later := p.use("gateway-1", p.newKey("default"))
	p.awaitCatchUp("gateway-1")
	p.kill("scheduler-1")
	check(t, p.fleet.Postgres.Restore(t.Context()))
	// The epoch passes the gateway's before that can ask again.
	p.exec(`WITH step AS (UPDATE key_epoch SET previous = epoch, epoch = next_version(epoch) RETURNING *)
		INSERT INTO key_changes SELECT epoch, previous, 'key-another', '', '' FROM step`)
	p.start("scheduler-1")
	p.awaitCatchUp("gateway-1")
	equal(t, "a key that the backup lacks is refused", later.refused(), true)
}
