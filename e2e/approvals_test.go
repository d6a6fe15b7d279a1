package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/mocknet"
)

// pending waits until so many of the sandbox's requests wait.
func (b *box) pending(n int) (all []*airlockv1.Approval) {
	b.t.Helper()
	eventually(b.t, fmt.Sprint(n, " requests wait"), func() bool {
		all = must(b.Client.ListApprovals(b.ctx, &airlockv1.ListApprovalsRequest{SandboxId: b.Id}))(b.t).Approvals
		return len(all) == n
	})
	return all
}

// begin makes a request in the background, and gives its answer's body.
func begin(ctx context.Context, client *http.Client, request string) <-chan string {
	answer := make(chan string, 1)
	go func() {
		method, url, _ := strings.Cut(request, " ")
		r, _ := http.NewRequestWithContext(ctx, method, url, nil)
		resp, err := client.Do(r)
		if err != nil {
			answer <- err.Error()
			return
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		answer <- string(body)
	}()
	return answer
}

func TestApprovals(t *testing.T) {
	h := startHosts(t)
	echoServer(t, must(net.Listen("tcp4", ":5432"))(t))
	operator := shared(t)
	_, s := operator.tenant("--cap-allow", "*", "--cap-allow", "0.0.0.0/0", "--cap-deny", "capped.test")
	s.setSecret("KEY", value, "--host", "api.test", "--header", "X-Key: {}")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--ask", "--secret", "KEY", "--allow", "GET api.test",
		"--deny", "denied.test", "--deny", "DELETE api.test")})
	in, client := b.inside()
	ask := func(request string) (id string, answer <-chan string) {
		t.Helper()
		answer = begin(b.ctx, client, request)
		return b.pending(1)[0].Id, answer
	}

	guest := make(chan string, 1)
	go func() {
		resp, _ := b.try(&airlockv1.ExecRequest{Command: "curl -s 'https://unheard-of.test/a?hush'"})
		guest <- resp.GetStdout()
	}()
	id := b.pending(1)[0].Id
	contains(t, "the listing", s.ok("egress", "pending"), "GET unheard-of.test:443/a")
	equal(t, "it was resolved before approval", mocks.Queried("unheard-of.test"), false)
	h.received()
	s.as(s.ok("token", b.Id)).fails([]string{"egress", "approve", id}, "this token can only")
	operator.fails([]string{"egress", "approve", id}, "there is no request")
	s.ok("egress", "approve", id)
	equal(t, "an approved request", <-guest, "hello from unheard-of.test")

	id, answer := ask("GET https://unheard-of.test/a")
	s.ok("egress", "reject", id)
	contains(t, "the same again, rejected", <-answer, "was rejected")
	s.fails([]string{"egress", "approve", id, "--always"}, "rejected already")
	h.received("GET unheard-of.test/a?hush")

	id, answer = ask("POST https://api.test/pay")
	s.ok("egress", "approve", id)
	equal(t, "an approved request that needs a secret", <-answer+" "+h.header("X-Key"), "hello from api.test "+value)

	t.Run("what cannot be approved", func(t *testing.T) {
		b.in(t).wantCurl("https://denied.test", noSuchHost, "https://capped.test", noSuchHost, "-X DELETE https://api.test", "403",
			"-d x -H 'X-HTTP-Method-Override: DELETE' https://api.test", "403", "http://"+mocknet.Closed, "403")
		id, answer := ask("GET https://closed.test/")
		s.ok("egress", "approve", id)
		contains(t, "a private address", <-answer, "its address is private")
		h.neverConnectedAt(mocknet.Closed)

		id, answer = ask("GET https://late.test/")
		s.ok("egress", "deny", b.Id, "POST late.test", "GET late.test")
		contains(t, "one that is denied while it waits", <-answer, "denied by the rule")
		b.pending(0)
		_, err := s.Client.ApproveEgress(s.ctx, &airlockv1.ApproveEgressRequest{Id: id})
		wantError(t, err, apierr.WrongState, "waits no longer")
	})

	t.Run("other protocols", func(t *testing.T) {
		conn := must(in.Dial(b.ctx, "tcp", "db.test:5432"))(t)
		defer conn.Close()
		asked := b.pending(1)[0]
		equal(t, "what is asked", asked.Protocol+" "+asked.Rule, "tcp db.test:5432")
		s.ok("egress", "approve", asked.Id)
		s.ok("egress", "allow", b.Id, "unrelated.test")
		must(io.WriteString(conn, "ping\n"))(t)
		check(t, conn.(*net.TCPConn).CloseWrite())
		equal(t, "what the host says", string(must(io.ReadAll(conn))(t)), "hi\nping\nbye\n")
	})

	t.Run("a client that has said all before it is approved", func(t *testing.T) {
		conn := must(in.Dial(b.ctx, "tcp", "db.test:5432"))(t)
		defer conn.Close()
		id := b.pending(1)[0].Id
		must(io.WriteString(conn, "ping\n"))(t)
		check(t, conn.(*net.TCPConn).CloseWrite())
		s.ok("egress", "approve", id)
		equal(t, "what the host says", string(must(io.ReadAll(conn))(t)), "hi\nping\nbye\n")
	})

	t.Run("many at once, and for good", func(t *testing.T) {
		var answers []<-chan string
		for range 16 {
			answers = append(answers, begin(b.ctx, client, "GET https://many.test/"))
		}
		first := b.pending(16)[0]
		contains(t, "one more", <-begin(b.ctx, client, "GET https://many.test/"), "16 requests waiting")
		s.ok("egress", "approve", first.Id, "--always")
		for _, answer := range answers {
			equal(t, "each that waited", <-answer, "hello from many.test")
		}
		b.pending(0)
	})

	t.Run("a client that gives up", func(t *testing.T) {
		ctx, giveUp := context.WithCancel(b.ctx)
		begin(ctx, client, "GET http://impatient.test/")
		id := b.pending(1)[0].Id
		giveUp()
		b.pending(0)
		s.ok("egress", "approve", id, "--always")
		b.in(t).wantCurl("http://impatient.test/", "200")

		for address, words := range map[string]string{
			"pay.test:80": "POST / HTTP/1.1\r\nHost: pay.test\r\nContent-Length: 1\r\n\r\nx", "probed.test:22": "",
		} {
			conn := must(in.Dial(b.ctx, "tcp", address))(t)
			must(io.WriteString(conn, words))(t)
			b.pending(1)
			conn.Close()
			b.pending(0)
		}
	})

	_, answer = ask("GET https://last.test/")
	s.ok("update", b.Id, "--ask=false")
	contains(t, "once it asks no more", <-answer, "no rule allows")
	b.logLines("approved as ask-")
}
