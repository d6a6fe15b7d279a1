package e2e

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func TestRulesChangeOneByOne(t *testing.T) {
	h := startHosts(t)
	s := shared(t)
	b := s.allowing([]string{"kept.test", "gone.test"})
	var changes sync.WaitGroup
	for i := range 20 {
		changes.Go(func() {
			req := &airlockv1.UpdateEgressRulesRequest{SandboxId: b.Id, Allow: []string{fmt.Sprint(i, ".n.test")}}
			if _, err := s.Client.UpdateEgressRules(s.ctx, req); err != nil {
				t.Error(err)
			}
		})
	}
	changes.Wait()
	b.want("curl -sfo /dev/null -w '%{http_code}\\n' 'http://[0-19].n.test' | grep -c 200", "20")

	s.ok("egress", "remove", b.Id, "Gone.TEST.")
	s.ok("egress", "deny", b.Id, "POST kept.test", "7.n.test")
	s.fails([]string{"egress", "remove", b.Id, "kept.test", "typo.test"}, `no rule "typo.test"`)
	s.fails([]string{"egress", "deny", b.Id, "passthrough a.test"}, "passthrough")
	contains(t, "allowing what is denied", s.cli("egress", "allow", b.Id, "7.n.test").stderr, "deny wins")
	b.wantCurl("http://gone.test", noSuchHost, "http://7.n.test", noSuchHost, "-d x http://kept.test", "403", "http://kept.test", "200")
	rules := must(b.get())(t).Egress
	equal(t, "the rules", fmt.Sprint(len(rules.Allow), rules.Deny), "21 [POST kept.test 7.n.test]")
	tooMany := []string{"egress", "allow", b.Id}
	for i := range 236 {
		tooMany = append(tooMany, fmt.Sprint(i, ".more.test"))
	}
	s.fails(tooMany, "256 allow rules")

	// What is suggested is what it takes, and stays to be read once the sandbox is gone.
	s.ok("egress", "allow", b.Id, "GET api.test/v1")
	const work = "curl -sfo /dev/null -d x https://api.test/v2/jobs; a=$?; curl -sfo /dev/null http://files.test/; echo $a $?"
	b.want(work, "22 6")
	b.logLines("files.test")
	s.ok("rm", b.Id)
	suggested := s.ok("egress", "suggest", b.Id)
	equal(t, "suggested", suggested, "--allow 'POST api.test:443/v2/jobs/'\n--allow files.test\n--allow gone.test")
	h.take()
	s.allowing([]string{"POST api.test:443/v2/jobs/", "files.test"}).want(work, "0 0")
}

func TestProfiles(t *testing.T) {
	h := startHosts(t)
	h.HandleFunc("/endless", func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	_, s := shared(t).tenant("--cap-allow", "*.test", "--cap-deny", "capped.test")
	set := func(flags ...string) { s.ok(append([]string{"egress", "profile", "set", "Web"}, flags...)...) }
	s.fails([]string{"create", "--allow", "@web"}, `no profile "web"`)
	set("--allow", "old.test", "--allow", "capped.test")
	s.fails([]string{"egress", "profile", "set", "outer", "--allow", "@web"}, "write its rules out")
	s.setSecret("KEY", value, "--host", "api.test", "--header", "X-Key: {}")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--allow", "@WEB", "--secret", "KEY")})
	asleep := s.allowing([]string{"@web"})
	asleep.suspend()
	b.wantCurl("http://old.test", "200", "http://capped.test", noSuchHost, "-d x https://api.test", "200")
	_, client := b.inside()
	endless := must(client.Get("https://old.test/endless"))(t)

	set("--allow", "new.test", "--deny", "POST api.test")
	if _, err := io.ReadAll(endless.Body); err == nil {
		t.Error("a download outlasted its rule")
	}
	b.wantCurl("http://new.test", "200", "http://old.test", noSuchHost, "-d x https://api.test", "403", "https://api.test", "200")
	asleep.wantCurl("http://new.test", "200", "http://old.test", noSuchHost)
	contains(t, "the listing", strings.Join(strings.Fields(s.ok("egress", "profile", "ls")), " "), "web new.test POST api.test")

	s.fails([]string{"egress", "allow", b.Id, "@other"}, `no profile "other"`)
	s.fails([]string{"egress", "profile", "rm", "web"}, "uses the profile")
	s.ok("egress", "remove", b.Id, "@web")
	s.ok("rm", asleep.Id)
	s.ok("egress", "profile", "rm", "web")
	b.wantCurl("http://new.test", noSuchHost)
	contains(t, "suggestions, once a profile is gone", s.ok("egress", "suggest", asleep.Id), "old.test")
}
