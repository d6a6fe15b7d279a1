package e2e

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/rand"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// servers are on loopback alone. Port 7000 echoes, and then says how much. Port 8000 shows
// what it was sent, and after an upgrade echoes.
const servers = `import socket, socketserver as s, threading
class Echo(s.StreamRequestHandler):
    def handle(self):
        n = 0
        while data := self.rfile.read1(65536): n += self.wfile.write(data)
        self.wfile.write(b"%d" % n)
class Web(Echo):
    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n"))
        if b"websocket" in head:
            self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
            return super().handle()
        self.wfile.write(b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nSet-Cookie: a=1; Domain=localhost\r\nSet-Cookie: airlock_preview=x\r\n\r\n" + head)
class V6(s.ThreadingTCPServer): address_family = socket.AF_INET6
threading.Thread(target=V6(("::1", 7000), Echo).serve_forever).start()
s.ThreadingTCPServer(("127.0.0.1", 8000), Web).serve_forever()
`

func (s *stack) serving() *box {
	b := s.create(&airlockv1.CreateSandboxRequest{})
	b.start(&airlockv1.StartProcessRequest{Argv: []string{"python3", "-c", servers}})
	eventually(s.t, "its servers listen", func() bool { return strings.Contains(b.sh("ss -ltn"), ":8000") })
	return b
}

func TestPortForward(t *testing.T) {
	beside(t)
	b := shared(t).serving()
	cmd := b.Command(b.ctx, "port-forward", b.Id[:12], ":7000", "0:7001")
	var complaints bytes.Buffer
	cmd.Stderr = &complaints
	lines := bufio.NewScanner(must(cmd.StdoutPipe())(t))
	check(t, cmd.Start())
	next := func() string { lines.Scan(); return lines.Text() }
	echo, closed := next(), next()

	b.suspend()
	conn := must(net.Dial("tcp", echo))(t).(*net.TCPConn)
	defer conn.Close()
	sent := must(io.ReadAll(io.LimitReader(rand.Reader, 3_000_000)))(t)
	go func() { _, _ = conn.Write(sent); _ = conn.CloseWrite() }()
	equal(t, "the echo, and what follows our end", bytes.Equal(must(io.ReadAll(conn))(t), append(sent, "3000000"...)), true)

	refused, err := net.Dial("tcp", closed)
	if err == nil {
		_, err = io.ReadAll(refused)
	}
	equal(t, "a closed port is an error", err != nil, true)
	check(t, cmd.Process.Signal(os.Interrupt))
	check(t, cmd.Wait())
	contains(t, "its complaint", complaints.String(), "port 7001; start its server")
	b.fails([]string{"port-forward", b.Id, "70000"}, "not a port")
}

// visit asks the gateway for a preview's URL, whose name need not resolve here.
func (s *stack) visit(link string, headers ...string) *http.Response {
	s.t.Helper()
	to := must(url.Parse(link))(s.t)
	req := must(http.NewRequestWithContext(s.ctx, "GET", s.Access.URL+to.RequestURI(), nil))(s.t)
	for req.Host = to.Host; len(headers) > 0; headers = headers[2:] {
		req.Header.Set(headers[0], headers[1])
	}
	resp := must(http.DefaultTransport.RoundTrip(req))(s.t)
	s.t.Cleanup(func() { resp.Body.Close() })
	return resp
}

func TestPreviews(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	_, stranger := shared(t).tenant()
	b := s.serving()
	link := s.ok("preview", b.Id, "8000")
	bare, token, _ := strings.Cut(link, "?airlock_token=")
	contains(t, "the link", bare, "://8000-"+b.Id+".localhost:")
	body := func(resp *http.Response) string { return string(must(io.ReadAll(resp.Body))(t)) }
	status := func(what string, want int, link string, headers ...string) {
		t.Helper()
		equal(t, what, s.visit(link, headers...).StatusCode, want)
	}
	status("with nothing", http.StatusForbidden, bare)
	status("with a stranger's key", http.StatusBadGateway, bare, "Airlock-Token", stranger.Access.APIKey)
	status("with a key in the URL", http.StatusForbidden, bare+"?airlock_token="+s.Access.APIKey)
	status("another port with that token", http.StatusForbidden, strings.Replace(link, "8000-", "7000-", 1))
	status("a closed port", http.StatusBadGateway, strings.Replace(bare, "8000-", "7001-", 1), "Airlock-Token", s.Access.APIKey)
	status("another domain", http.StatusMisdirectedRequest, strings.Replace(bare, ".localhost", ".example.com", 1)+"console/")
	_, err := s.as(token).Client.Exec(s.ctx, &airlockv1.ExecRequest{SandboxId: b.Id, Command: "true"})
	wantError(t, err, apierr.Forbidden, "only connect to port 8000")

	opened := s.visit(bare+"/x?a=1&airlock_token="+token, "Accept", "text/html")
	equal(t, "a browser is sent on", opened.Header.Get("Location"), strings.SplitN(bare, ":", 2)[1]+"/x?a=1")
	cookie := "mine=1; airlock_preview=" + opened.Cookies()[0].Value
	b.pause()
	resp := s.visit(bare+"v1/sandboxes?a=1;b", "Cookie", cookie, "Authorization", "Bearer "+s.Access.APIKey, "Referer", link, "X-Own", "kept")
	seen := body(resp)
	for _, want := range []string{"GET /v1/sandboxes?a=1;b ", "Cookie: mine=1\r", "X-Own: kept", "Host: 8000-" + b.Id} {
		contains(t, "what the guest saw", seen, want)
	}
	equal(t, "our credentials there", strings.Contains(seen, "airlock_"), false)
	equal(t, "its cookies", strings.Join(resp.Header["Set-Cookie"], "|"), "a=1")
	contains(t, "its own credentials", body(s.visit(link, "Authorization", "Bearer theirs")), "Bearer theirs")
	status("from another preview's page", http.StatusForbidden, bare, "Cookie", cookie, "Origin", "http://9000-"+b.Id+".localhost")

	routed := s.http("GET", "/page", "", "E2b-Sandbox-Id", b.Id, "E2b-Sandbox-Port", "8000")
	equal(t, "by E2B's headers, on our origin", jsonOf(t, []any{routed.status, routed.header.Get("Content-Security-Policy"), routed.header["Set-Cookie"]}), `[200,"sandbox",null]`)

	equal(t, "a public link", s.ok("preview", b.Id, "8000", "--public"), bare)
	b.suspend()
	upgraded := s.visit(bare, "Connection", "Upgrade", "Upgrade", "websocket")
	equal(t, "an upgrade", upgraded.StatusCode, http.StatusSwitchingProtocols)
	socket, echoed := upgraded.Body.(io.ReadWriter), make([]byte, 4)
	_, err1 := io.WriteString(socket, "ping")
	_, err2 := io.ReadFull(socket, echoed)
	check(t, cmp.Or(err1, err2))
	equal(t, "its echo", string(echoed), "ping")
	status("another port stays private", http.StatusForbidden, strings.Replace(bare, "8000-", "7000-", 1))
	s.ok("preview", b.Id, "8000", "--private")
	status("private again", http.StatusForbidden, bare)
	_, _ = io.ReadAll(socket) // That has ended it too.
	s.fails([]string{"create", "--public-port", "9-1"}, "ends before it starts")
}
