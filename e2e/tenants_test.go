package e2e

import (
	"crypto/rand"
	"fmt"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/testenv"
)

// as is the stack with another key.
func (s *stack) as(key string) *stack {
	other := must(testenv.Remote(s.Home, s.Access.URL, key))(s.t)
	s.t.Cleanup(func() { other.Client.Close() })
	return &stack{other, s.t, s.ctx}
}

// tenant makes one, and returns the stack as it sees it.
func (s *stack) tenant(limits ...string) (name string, view *stack) {
	s.t.Helper()
	name = strings.ToLower(rand.Text())
	s.ok(append([]string{"tenant", "create", name}, limits...)...)
	return name, s.as(s.ok("key", "create", "--tenant", name))
}

func TestQuotasHoldForEveryWayToASandbox(t *testing.T) {
	operator := shared(t)
	name, s := operator.tenant("--sandboxes", "2")
	set := func(limits ...string) { t.Helper(); operator.ok(append([]string{"tenant", "set", name}, limits...)...) }
	errs := make(chan error)
	for range 5 {
		go func() { _, err := s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{}); errs <- err }()
	}
	for range 5 {
		if err := <-errs; err != nil {
			wantError(t, err, apierr.OverQuota, "3 sandboxes")
		}
	}
	all := s.list()
	equal(t, "made by callers at once", len(all), 2)
	b, asleep := s.own(all[0]), s.own(all[1])
	saved := b.snapshot()
	asleep.suspend()
	refused := func(words string, ways ...string) {
		t.Helper()
		for _, way := range ways {
			r := s.cli(strings.Fields(way)...)
			equal(t, way, r.status, 125)
			contains(t, way, r.stderr, words)
		}
	}
	making := []string{"create", "create --from " + saved.Id, "fork " + b.Id}
	waking := []string{"resume " + asleep.Id, "exec " + asleep.Id + " -- true", "rollback " + asleep.Id + " " + saved.Id}
	refused("3 sandboxes, and the quota is 2", making...)
	set("--sandboxes", "none", "--cpus", "1")
	refused("2 vCPUs", append(making, waking...)...)
	set("--cpus", "none", "--memory", "1000M")
	refused("1024 MiB of memory", append(making, waking...)...)
	set("--memory", "none", "--stored", "1M")
	refused("stored bytes", append(making, "snapshot create "+b.Id)...)
	asleep.want("echo awake", "awake")
	used := must(s.Client.GetTenant(s.ctx, &airlockv1.GetTenantRequest{Id: "me"}))(t).Usage
	equal(t, "usage", fmt.Sprint(used.Sandboxes, used.Cpus, used.MemoryMib, used.StoredBytes > 1<<20), "2 2 1024 true")
	contains(t, "tenant ls", operator.ok("tenant", "ls"), name)

	set("--requests-per-second", "2")
	answers, seen := make(chan answer), map[string]bool{}
	for range 30 {
		go func() { answers <- s.http("GET", b.path(""), "") }()
	}
	equal(t, "another tenant meanwhile", operator.http("GET", "/v1/sandboxes", "").status, 200)
	for range 30 {
		a := <-answers
		seen[fmt.Sprint(a.status, a.header["Retry-After"])] = true
	}
	equal(t, "statuses and hints", fmt.Sprint(seen), "map[200 []:true 429 [1]:true]")
	equal(t, "one user's several calls", s.ok("exec", b.Id, "--", "echo", "paced"), "paced")
	set("--requests-per-second", "none")
}

func TestACapBoundsATenantsRules(t *testing.T) {
	h, operator := startHosts(t), shared(t)
	name, s := operator.tenant("--cap-allow", "*.good.test", "--cap-deny", "not.good.test")
	s.setSecret("KEY", value, "--host", "api.test")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--allow", "*.test", "--secret", "KEY")})
	const noName = "exit 6"
	b.wantCurl("https://a.good.test/", "200", "https://not.good.test/", noName, "https://evil.test/", noName, `-H "Authorization: $KEY" https://api.test/`, noName)
	h.received("GET a.good.test/")
	contains(t, "the log", b.logLines("evil.test"), "the operator's cap")
	contains(t, "lifting it oneself", s.cli("tenant", "set", name, "--cap", "none").stderr, "operator's key")
	operator.ok("tenant", "set", name, "--cap-allow", "GET api.test")
	b.wantCurl("https://a.good.test/", noName, "-d x https://api.test/", "403", `-H "Authorization: $KEY" https://api.test/`, "200")
	equal(t, "what arrived", h.header("Authorization"), value)
	operator.ok("tenant", "set", name, "--cap", "none")
	b.wantCurl("https://evil.test/", "200")
}

func TestKeysAndTokensEnd(t *testing.T) {
	operator := shared(t)
	name, owner := operator.tenant()
	keyed := client.WithIdempotencyKey(operator.ctx, name)
	key := must(operator.Client.CreateKey(keyed, &airlockv1.CreateKeyRequest{Tenant: name, Name: "ci"}))(t)
	equal(t, "a retry's secret", must(operator.Client.CreateKey(keyed, &airlockv1.CreateKeyRequest{Tenant: name, Name: "ci"}))(t).Secret, key.Secret)
	s := owner.as(key.Secret)
	b := owner.own(&airlockv1.Sandbox{Id: s.ok("create")})
	withToken := &box{s.as(s.ok("token", b.Id)), b.Sandbox}
	withToken.want("echo private-words", "private-words")

	brief := &box{owner.as(owner.ok("token", b.Id, "--ttl", "2s")), b.Sandbox}
	_, err := brief.try(&airlockv1.ExecRequest{Command: "sleep 1000"})
	wantError(t, err, apierr.Unauthenticated, "expired")
	_, err = brief.get()
	wantError(t, err, apierr.Unauthenticated, "expired")

	cut := make(chan error)
	go func() {
		_, err := withToken.try(&airlockv1.ExecRequest{Command: "touch /tmp/begun; sleep 1000"})
		cut <- err
	}()
	b.sh("until [ -e /tmp/begun ]; do sleep 0.1; done")
	operator.ok("key", "revoke", key.Secret) // As one would after a leak.
	contains(t, "the key", s.cli("ls").stderr, "revoked")
	wantError(t, <-cut, apierr.Unauthenticated, "revoked")
	contains(t, "another key's revoke", owner.cli("key", "revoke", key.Id).stderr, "operator's key")

	token := must(owner.Client.CreateToken(b.ctx, &airlockv1.CreateTokenRequest{SandboxId: b.Id}))(t)
	owner.ok("key", "revoke", token.Id)
	contains(t, "a token that its tenant has revoked", owner.as(token.Secret).cli("get", b.Id).stderr, "revoked")

	var log string
	eventually(t, "the audit log is whole", func() bool { log = owner.ok("audit"); return strings.Count(log, token.Id) == 2 })
	for _, line := range []string{key.Id + " CreateSandbox " + b.Id + " OK", "Exec " + b.Id + " UNAUTHENTICATED", "RevokeKey " + key.Id + " FORBIDDEN"} {
		contains(t, "the audit log", strings.Join(strings.Fields(log), " "), line)
	}
	contains(t, "the operator's", operator.ok("audit", "--target", key.Id), "CreateKey")
	shown := operator.ok("audit", "-n", "0", "--json") + operator.ok("key", "ls", "--json")
	equal(t, "a secret or a command is shown", strings.Contains(shown, key.Secret) || strings.Contains(shown, "private-words"), false)

	equal(t, "an ordinary key sees the operator's acts", strings.Contains(operator.as(operator.ok("key", "create", "--tenant", "me")).ok("audit"), name), false)
	contains(t, "an empty tenant", operator.cli("key", "create", "--tenant", "").stderr, "want a value")

	first := must(operator.Client.ListKeys(operator.ctx, &airlockv1.ListKeysRequest{}))(t).Keys[0]
	contains(t, "revoking the last operator's key", operator.cli("key", "revoke", first.Id).stderr, "make another first")
}
