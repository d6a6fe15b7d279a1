package controlplane

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/home"
)

// changeAtRandom makes one of the calls that lock secrets, sandboxes or their tenant.
func (p *plane) changeAtRandom(random *rand.Rand, sandboxes []string) (err error) {
	ctx := p.t.Context()
	secret := func() string { return fmt.Sprint("s", random.IntN(3)) }
	host := fmt.Sprintf("h%d.test", random.IntN(100))
	secrets := map[string]string{"A": secret(), "B": secret()}
	switch random.IntN(10) {
	case 0:
		err = p.deleteSecret(secret())
	case 1:
		_, err = p.api.RotateMasterKey(ctx, &airlockv1.RotateMasterKeyRequest{})
	case 2:
		_, err = p.api.UpdateTenant(ctx, &airlockv1.UpdateTenantRequest{
			Id: "default",
			Tenant: &airlockv1.Tenant{
				Quota:     &airlockv1.Quota{Sandboxes: new(int32(1000))},
				EgressCap: &airlockv1.EgressPolicy{Allow: []string{"*", host}},
			},
			UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"quota", "egress_cap"}},
		})
	case 3:
		_, err = p.api.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{Secrets: secrets})
	case 4, 5, 6:
		to := &airlockv1.Sandbox{Secrets: secrets, PublicPorts: []string{fmt.Sprint(1 + random.IntN(100))}}
		err = p.update(sandboxes[random.IntN(len(sandboxes))], to, "secrets", "public_ports")
	default:
		err = p.setSecret(secret(), host)
	}
	return err
}

func TestChangesSideBySideNeitherDeadlockNorGetLost(t *testing.T) {
	p := startPlane(t, 1)
	p.worker.onlyBeats.Store(true) // So that no repair makes up for a change that was lost.
	var sandboxes []string
	for range 4 {
		sandboxes = append(sandboxes, p.create(&airlockv1.CreateSandboxRequest{}))
	}
	var callers sync.WaitGroup
	for seed := range uint64(8) {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 40 {
				if err := p.changeAtRandom(random, sandboxes); err != nil && !apierr.NoSecret.Has(err) {
					t.Error(err)
				}
			}
		})
	}
	callers.Wait()

	secrets := must(p.api.ListSecrets(t.Context(), &airlockv1.ListSecretsRequest{}))(t).Secrets
	for sb, err := range p.api.Sandboxes(t.Context(), &airlockv1.ListSandboxesRequest{}) {
		check(t, err)
		var hosts []string
		for _, secret := range secrets {
			if slices.Contains([]string{sb.Secrets["A"], sb.Secrets["B"]}, secret.Name) {
				hosts = append(hosts, secret.Hosts...)
			}
		}
		equal(t, "hosts in force", p.hostsInForce(sb.Id), strings.Join(hosts, " "))
	}
	equal(t, "secrets counted", p.count("SELECT secrets FROM secret_counts"), len(secrets))
	p.wantNoDeadlock()
}

// A secret that is missing cannot be locked in its turn, and locking it any later could deadlock.
func TestASecretThatAppearsDuringAnUpdateCausesNoDeadlock(t *testing.T) {
	p := startPlane(t, 1)
	gaining := p.create(&airlockv1.CreateSandboxRequest{PublicPorts: []string{"80"}})
	having := p.create(&airlockv1.CreateSandboxRequest{PublicPorts: []string{"80"}})
	late := &airlockv1.Sandbox{Secrets: withSecret("late").Secrets}

	tx := p.lock("SELECT FROM key_epoch FOR UPDATE")
	gained := begin(func() error { return p.update(gaining, late, "secrets", "public_ports") })
	awaitWaiters(p, 1, gained)
	waiting := 1 - len(gained)
	check(t, p.setSecret("late", "old.test"))
	check(t, p.update(having, late, "secrets"))
	closed := begin(func() error { return p.update(having, &airlockv1.Sandbox{}, "public_ports") })
	awaitWaiters(p, waiting+1, closed)
	narrowed := begin(func() error { return p.setSecret("late", "new.test") })
	awaitWaiters(p, waiting+2, narrowed)
	check(t, tx.Commit(t.Context()))

	check(t, errors.Join(<-closed, <-narrowed))
	equal(t, "refused for the missing secret", apierr.NoSecret.Has(<-gained), true)
	p.wantNoDeadlock()
}

func (p *plane) wantNoDeadlock() {
	// The client repeats a call that a deadlock has ended, so only the statistics show one.
	p.flushStatistics()
	if n := p.count("SELECT sum(deadlocks)::bigint FROM pg_stat_database"); n > 0 {
		log := must(os.ReadFile(home.LogFile(p.fleet.Dir, "postgres")))(p.t)
		p.t.Errorf("%d deadlocks; Postgres's log:\n%s", n, log)
	}
}
