package controlplane

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/testenv"
)

func (p *plane) setSecret(name, host string) error {
	req := &airlockv1.SetSecretRequest{Name: name, Value: "a long enough value", Hosts: []string{host}, Transient: true}
	_, err := p.api.SetSecret(p.t.Context(), req)
	return err
}

func (p *plane) deleteSecret(name string) error {
	_, err := p.api.DeleteSecret(p.t.Context(), &airlockv1.DeleteSecretRequest{Name: name})
	return err
}

func withSecret(name string) *airlockv1.CreateSandboxRequest {
	return &airlockv1.CreateSandboxRequest{Secrets: map[string]string{"TOKEN": name}}
}

// hostsInForce are those of the secrets in the worker's policy for a sandbox.
func (p *plane) hostsInForce(id string) string {
	var hosts []string
	for _, secret := range p.worker.vm(id).policy.Secrets {
		hosts = append(hosts, secret.Hosts...)
	}
	return strings.Join(hosts, " ")
}

type attached struct {
	id  string
	err error
}

// attachers are the ways for a sandbox to gain a secret. Each prepares, and returns the call.
var attachers = map[string]func(p *plane, secret string) func() attached{
	"create": func(p *plane, secret string) func() attached {
		return func() attached {
			sb, err := p.api.CreateSandbox(p.t.Context(), withSecret(secret))
			return attached{sb.GetId(), err}
		}
	},
	"fork": func(p *plane, secret string) func() attached {
		parent := p.create(withSecret(secret))
		return func() attached {
			resp, err := p.api.ForkSandbox(p.t.Context(), &airlockv1.ForkSandboxRequest{Id: parent})
			if err != nil {
				return attached{err: err}
			}
			return attached{resp.Children[0].GetSandbox().GetId(), apierr.FromProblem(resp.Children[0].GetProblem())}
		}
	},
	"update": func(p *plane, secret string) func() attached {
		id := p.create(&airlockv1.CreateSandboxRequest{PublicPorts: []string{"80"}})
		return func() attached {
			to := &airlockv1.Sandbox{Secrets: withSecret(secret).Secrets}
			return attached{id, p.update(id, to, "secrets", "public_ports")}
		}
	},
}

// lastLocks are taken by every attacher, once it has checked its secrets and before it commits.
const lastLocks = "SELECT FROM workers, key_epoch FOR UPDATE"

// race runs two calls, of which the first is held up by a lock until the second has got as far as it can.
func race[A, B any](p *plane, lock string, first func() A, second func() B) (A, B) {
	tx := p.lock(lock)
	a := begin(first)
	awaitWaiters(p, 1, a)
	b := begin(second)
	awaitWaiters(p, 2, b)
	check(p.t, tx.Commit(p.t.Context()))
	return <-a, <-b
}

func TestNoRaceLosesAChangeOfASecret(t *testing.T) {
	wantNoChangeLost(startPlane(t, 1), apierr.NoSecret.Has)
}

// wantNoChangeLost lets a call that names a secret which is being deleted fail with a refusal.
func wantNoChangeLost(shared *plane, isRefusal func(error) bool) {
	for way, prepare := range attachers {
		for _, change := range []string{"delete", "narrow"} {
			for _, first := range []string{way, change} {
				secret := fmt.Sprintf("%s.%s.%s-first", way, change, first)
				shared.t.Run(secret, func(t *testing.T) {
					p := shared.in(t)
					check(t, p.setSecret(secret, "old.test"))
					attach := prepare(p, secret)
					changeSecret := func() error { return p.deleteSecret(secret) }
					if change == "narrow" {
						changeSecret = func() error { return p.setSecret(secret, "new.test") }
					}
					var got attached
					var err error
					if first == way {
						got, err = race(p, lastLocks, attach, changeSecret)
					} else {
						holder := "SELECT FROM sandboxes WHERE id = '" + p.create(withSecret(secret)) + "' FOR UPDATE"
						err, got = race(p, holder, changeSecret, attach)
					}
					check(t, err)
					if change == "delete" && isRefusal(got.err) {
						having := p.count("SELECT count(*) FROM sandboxes WHERE secrets->>'TOKEN' = $1", secret)
						equal(t, "sandboxes that have it", having, 0)
						return
					}
					check(t, got.err)
					if change == "delete" {
						equal(t, "secrets attached", len(p.get(got.id).Secrets), 0)
						equal(t, "hosts in force", p.hostsInForce(got.id), "")
					} else {
						equal(t, "hosts in force", p.hostsInForce(got.id), "new.test:443")
					}
				})
			}
		}
	}
}

func TestAForkGoesOnWithoutADeletedSecret(t *testing.T) {
	p := startPlane(t, 1)
	check(t, p.setSecret("doomed", "old.test"))
	fork := attachers["fork"](p, "doomed")
	tx := p.lock("SELECT FROM secrets FOR UPDATE")
	forked := begin(fork)
	awaitWaiters(p, 1, forked)
	must(tx.Exec(t.Context(), "DELETE FROM secrets"))(t)
	check(t, tx.Commit(t.Context()))
	child := <-forked
	check(t, child.err)
	equal(t, "the child's secrets", len(p.get(child.id).Secrets), 0)
}

func TestPruningSparesASecretThatIsBeingAttached(t *testing.T) {
	p := startPlane(t, 2)
	p.kill("scheduler-2")
	p.awaitServices()
	for _, name := range []string{"unused", "attached", "wanted"} {
		check(t, p.setSecret(name, "old.test"))
	}
	p.create(withSecret("attached"))
	p.exec("UPDATE secrets SET update_time = now() - interval '1 hour'")
	tx := p.lock(lastLocks)
	created := begin(attachers["create"](p, "wanted"))
	awaitWaiters(p, 1, created)

	check(t, p.fleet.Parts["scheduler-2"].Start()) // It prunes as it starts.
	until(t, "it has pruned", func() bool { return p.count("SELECT count(*) FROM secrets WHERE name = 'unused'") == 0 })
	check(t, tx.Commit(t.Context()))
	got := <-created
	check(t, got.err)
	equal(t, "hosts in force", p.hostsInForce(got.id), "old.test:443")
	equal(t, "secrets left", p.count("SELECT count(*) FROM secrets"), 2)
}

// injecting is E2B's network rules for one header.
func injecting(value string) string {
	return fmt.Sprintf(`{"rules": {"api.test": [{"transform": {"headers": {"Authorization": "Bearer %s"}}}]}}`, value)
}

func TestSetNetworkKeepsASecretAttachedMeanwhile(t *testing.T) {
	p := startPlane(t, 1)
	check(t, p.setSecret("own", "own.test"))
	id := p.createE2B(`{"network": ` + injecting("the-first-value") + `}`)
	firstHeader := p.get(id).Secrets["AIRLOCK_HEADER_0"]
	setNetwork := func() int {
		status, _ := p.tryE2B("PUT", "/sandboxes/"+id+"/network", injecting("the-second-value"))
		return status
	}
	attach := func() error { return p.update(id, &airlockv1.Sandbox{Secrets: withSecret("own").Secrets}, "secrets") }
	// The broker's lock holds the edge between its reading the sandbox and its changing it.
	status, err := race(p, "SELECT pg_advisory_xact_lock(7700001)", setNetwork, attach)
	check(t, err)
	equal(t, "the status", status, http.StatusNoContent)
	secrets := p.get(id).Secrets
	equal(t, "variables", fmt.Sprint(slices.Sorted(maps.Keys(secrets))), "[AIRLOCK_HEADER_0 TOKEN]")
	equal(t, "the first header is left", secrets["AIRLOCK_HEADER_0"] == firstHeader, false)

	tooMany := map[string]string{}
	for i := range 31 {
		tooMany[fmt.Sprint("MORE_", i)] = "own"
	}
	for why, given := range map[string]map[string]string{"over 32": tooMany, "does not start with": {"OTHER": "own"}} {
		_, err := p.api.UpdateSandbox(t.Context(), &airlockv1.UpdateSandboxRequest{
			Id:            id,
			Sandbox:       &airlockv1.Sandbox{Secrets: given},
			UpdateMask:    &fieldmaskpb.FieldMask{Paths: []string{"secrets"}},
			SecretsPrefix: "MORE_",
		})
		equal(t, fmt.Sprintf("%v says %q", err, why), strings.Contains(apierr.Message(err), why), true)
	}
}

func TestSettingASecretConcernsOnlyItsSandboxes(t *testing.T) {
	p := startPlane(t, 1)
	p.worker.onlyBeats.Store(true)
	for range 5 {
		p.createE2B(`{"network": ` + injecting("the-same-value") + `}`)
	}
	equal(t, "policies sent for a header that has not changed", p.worker.policyOrders.Load(), 0)

	stuck := p.create(&airlockv1.CreateSandboxRequest{})
	order := p.worker.hold(stuck, "set_policy")
	updated := begin(func() error { return p.update(stuck, &airlockv1.Sandbox{}, "egress") })
	<-order.reached
	created := begin(func() error { return p.setSecret("unrelated", "api.test") })
	until(t, "a secret is set, while another sandbox's rules wait", func() bool { return len(created) > 0 })
	order.release(nil)
	check(t, <-created)
	check(t, <-updated)
}

func TestATenantHasUpToTenThousandSecrets(t *testing.T) {
	p := startPlane(t, 1)
	p.exec(`INSERT INTO secrets (tenant_id, name, hosts, header, replace_in, sealed)
		SELECT 'default', 's' || n, '{api.test}', '', '{}', '' FROM generate_series(1, 9999) n`)
	check(t, p.setSecret("last", "api.test"))
	equal(t, "one more is refused", apierr.LimitReached.Has(p.setSecret("more", "api.test")), true)
	check(t, p.setSecret("last", "other.test"))
	check(t, p.deleteSecret("s1"))
	check(t, p.setSecret("more", "api.test"))
}

// copySandbox adds $2 sandboxes like $1, each with two tokens. They share its secret, and have one of their own.
var copySandbox = []string{
	`INSERT INTO secrets (tenant_id, name, hosts, header, replace_in, sealed, transient)
	SELECT 'default', $1::text || n, '{api.test}', '', '{}', '', true FROM generate_series(1, $2) n`,
	`INSERT INTO sandboxes (id, tenant_id, state, template, cpus, memory_mib, disk_mib, env, labels, worker, vmm,
		emulated, wake_on_use, expire_time, secrets)
	SELECT id || n, tenant_id, state, template, cpus, memory_mib, disk_mib, env, labels, worker, vmm, emulated,
		wake_on_use, expire_time, secrets || jsonb_build_object('OWN', id || n)
	FROM sandboxes, generate_series(1, $2) n WHERE id = $1`,
	`INSERT INTO api_keys (sha256, tenant_id, operator, sandbox_id, maker_id, port)
	SELECT sha256 || int4send(n), tenant_id, operator, sandbox_id || n, maker_id, port
	FROM api_keys, generate_series(1, $2) n WHERE sandbox_id = $1`,
}

// rowsPerCreate is how many rows Postgres reads and writes for each create, beside so many other sandboxes.
func rowsPerCreate(t *testing.T, others int) int {
	const creates = 20
	p := startPlane(t, 1)
	p.worker.onlyBeats.Store(true)
	// Half of the creates come first, so that plans are prepared while the tables are small.
	for i := range creates {
		id := p.createE2B(`{"network": ` + injecting(fmt.Sprint("the-value-", i%2*i)) + `}`)
		if i == creates/2 && others > 0 {
			tx := must(p.db.Begin(t.Context()))(t)
			for _, sql := range copySandbox {
				must(tx.Exec(t.Context(), sql, id, others))(t)
			}
			// As autovacuum soon would. Until then the chores of each second scan the table, which is no create's doing.
			must(tx.Exec(t.Context(), "ANALYZE sandboxes"))(t)
			check(t, tx.Commit(t.Context()))
		}
	}
	p.flushStatistics()
	return p.count(`SELECT sum(seq_tup_read + idx_tup_fetch + n_tup_ins + n_tup_upd + n_tup_del)::bigint
		FROM pg_stat_user_tables WHERE relname IN ('sandboxes', 'secrets', 'api_keys')`) / creates
}

func TestTheThousandthCreateCostsWhatTheFirstDid(t *testing.T) {
	alone := rowsPerCreate(t, 0)
	for _, others := range []int{1000, 9900} {
		t.Run(fmt.Sprint(others), func(t *testing.T) {
			if others > 1000 {
				testenv.NeedFull(t)
			}
			rows := rowsPerCreate(t, others)
			t.Logf("rows for each create: %d alone, %d beside %d others", alone, rows, others)
			if rows > 2*alone {
				t.Error("a create's cost grows with the sandboxes that there are")
			}
		})
	}
}
