package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

// hosts are all the mock web servers, and what has reached them.
type hosts struct {
	*http.ServeMux
	t *testing.T

	mu          sync.Mutex
	requests    []*http.Request
	connections []string
}

func startHosts(t *testing.T) *hosts {
	h := &hosts{ServeMux: http.NewServeMux(), t: t}
	server := must(mocks.Serve(h, func(address string) { h.note(func() { h.connections = append(h.connections, address) }) }))(t)
	t.Cleanup(func() { server.Close() })
	return h
}

func (h *hosts) note(change func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change()
}

func (h *hosts) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.note(func() { h.requests = append(h.requests, r.Clone(r.Context())) })
	if _, pattern := h.Handler(r); pattern != "" && r.URL.Path == pattern || strings.HasSuffix(pattern, "/") {
		h.ServeMux.ServeHTTP(w, r)
		return
	}
	fmt.Fprint(w, "hello from ", r.Host)
}

// take returns the requests since the last time.
func (h *hosts) take() (requests []*http.Request) {
	h.note(func() { requests, h.requests = h.requests, nil })
	return requests
}

// received checks all the requests since the last time.
func (h *hosts) received(want ...string) {
	h.t.Helper()
	var got []string
	for _, r := range h.take() {
		got = append(got, r.Method+" "+r.Host+r.RequestURI)
	}
	if !slices.Equal(got, want) {
		h.t.Errorf("the hosts received %q, want %q", got, want)
	}
}

func (h *hosts) neverConnectedAt(address string) {
	h.t.Helper()
	h.note(func() {
		if slices.ContainsFunc(h.connections, func(c string) bool { return strings.HasPrefix(c, address+":") }) {
			h.t.Errorf("%s was connected to", address)
		}
	})
}

func (s *stack) allowing(allow []string, deny ...string) *box {
	s.t.Helper()
	return s.create(&airlockv1.CreateSandboxRequest{Egress: &airlockv1.EgressPolicy{Allow: allow, Deny: deny}})
}

// curl returns the status that the guest's curl saw, or "exit N".
func (b *box) curl(args string) string {
	b.t.Helper()
	resp := b.exec(&airlockv1.ExecRequest{Command: "curl -s -o /dev/null -w '%{http_code}' " + args})
	if resp.ExitCode != 0 {
		return fmt.Sprint("exit ", resp.ExitCode)
	}
	return resp.Stdout
}

func (b *box) wantCurl(cases ...string) {
	b.t.Helper()
	for i := 0; i < len(cases); i += 2 {
		equal(b.t, "curl "+cases[i], b.curl(cases[i]), cases[i+1])
	}
}

// inside is for protocols that the base template has no client for.
func (b *box) inside() (*testenv.Inside, *http.Client) {
	in := must(b.Inside(b.ctx, b.Id))(b.t)
	transport := &http.Transport{DialContext: in.Dial, TLSClientConfig: in.TLS.Clone(), DisableCompression: true}
	b.t.Cleanup(func() {
		transport.CloseIdleConnections()
		in.Close()
	})
	return in, &http.Client{Transport: transport}
}

// echoServer greets first, then echoes until the end, then says goodbye.
func echoServer(t *testing.T, listener net.Listener) {
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, io.MultiReader(strings.NewReader("hi\n"), conn, strings.NewReader("bye\n")))
			}()
		}
	}()
}

// logLines waits until the sandbox's egress log has the words, and returns it.
func (b *box) logLines(words string) (log string) {
	b.t.Helper()
	eventually(b.t, "the log has "+words, func() bool { log = b.ok("egress", "log", b.Id); return strings.Contains(log, words) })
	return log
}
