package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func TestNames(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant("--sandboxes", "2")
	_, stranger := shared(t).tenant()
	ids := make([]string, 20)
	var callers errgroup.Group
	for i := range ids {
		callers.Go(func() error {
			sb, err := s.Client.CreateSandbox(s.ctx, &airlockv1.CreateSandboxRequest{Name: "my-app.v1", IfMissing: true})
			ids[i] = sb.GetId()
			return err
		})
	}
	check(t, callers.Wait())
	b := s.own(&airlockv1.Sandbox{Id: ids[0]})
	equal(t, "different ids", len(slices.Compact(ids)), 1)
	equal(t, "sandboxes", len(s.list()), 1)
	equal(t, "by the CLI", s.ok("create", "--name", "my-app.v1", "--if-missing"), b.Id)
	s.fails([]string{"create", "--name", "my-app.v1"}, "already")
	s.fails([]string{"create", "--if-missing"}, "needs a name")
	for _, name := range []string{"My", "-a", "a b", "a/b", b.Id, strings.Repeat("a", 64)} {
		s.fails([]string{"create", "--name", name}, "not a sandbox's name")
	}

	s.ok("cp", files(t, "a", "text")+"/a", "my-app.v1:")
	equal(t, "a command", s.ok("exec", "my-app.v1", "cat", "a"), "text")
	equal(t, "over HTTP", s.json("POST", "/v1/sandboxes/my-app.v1/exec", `{"command": "cat a"}`)["stdout"], any("text"))
	holder := s.as(s.json("POST", "/v1/sandboxes/my-app.v1/tokens", "{}")["secret"].(string))
	equal(t, "with its token", holder.ok("exec", "my-app.v1", "cat", "a"), "text")
	stranger.fails([]string{"exec", "my-app.v1", "true"}, "there is no sandbox")
	stranger.create(&airlockv1.CreateSandboxRequest{Name: "my-app.v1"})

	// The name passes to another sandbox, and takes neither calls nor tokens along.
	s.ok("update", "my-app.v1", "--name", "old")
	next := s.create(&airlockv1.CreateSandboxRequest{Name: "my-app.v1"})
	equal(t, "the new holder", s.json("POST", "/v1/sandboxes/my-app.v1/exec", `{"command": "hostname"}`)["stdout"], any(next.Id+"\n"))
	holder.fails([]string{"exec", "my-app.v1", "true"}, "this token can only")
	s.fails([]string{"update", "old", "--name", "my-app.v1"}, "already")
	for range 2 {
		s.json("DELETE", "/v1/sandboxes/old", "", "Idempotency-Key", "once")
	}
	s.fails([]string{"get", "old"}, "there is no sandbox")
	s.ok("update", next.Id, "--name", "old")
}

func TestUpdate(t *testing.T) {
	beside(t)
	b := shared(t).create(&airlockv1.CreateSandboxRequest{
		Labels: map[string]string{"a": "1", "b": "1"}, Env: map[string]string{"KEPT": "1", "GONE": "1", "LANG": "C"},
	})
	b.pause()
	b.ok("update", b.Id, "--label", "c=2", "--remove-label", "b", "--ttl", "1h", "--idle-pause", "never", "--auto-restart",
		"--env", "NEW=it's \xff", "--remove-env", "GONE", "--remove-env", "LANG", "--allow", "a.test")
	sb := must(b.get())(t)
	equal(t, "its settings", fmt.Sprint(sb.Labels, sb.ExpireTime != nil, sb.IdlePause.AsDuration(), sb.AutoRestart, sb.Egress.Allow),
		"map[a:1 c:2] true 0s true [a.test]")
	const show = `printf '%q ' "$KEPT" "${GONE-unset}" "$LANG" "$NEW"`
	const shown = `1 unset C.UTF-8 $'it\'s \377'`
	b.want(show, shown)
	b.put("/show", show)
	b.want("su - user -c 'bash /show'", shown)
	b.suspend()
	b.want(show, shown)

	b.ok("update", b.Id, "--ttl", "never", "--allow", "", "--auto-restart=false")
	sb = must(b.get())(t)
	equal(t, "what was undone", fmt.Sprint(sb.ExpireTime != nil, sb.AutoRestart, sb.Egress.Allow), "false false []")
	b.fails([]string{"update", b.Id}, "what to change")
}
