package e2e

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/mocknet"
)

// curl's statuses.
const (
	noSuchHost = "exit 6"
	tlsRefused = "exit 35"
)

func TestForgedNamesAndSharedAddresses(t *testing.T) {
	h := startHosts(t)
	b := shared(t).allowing([]string{"api.example.test"})
	standIn := b.sh("getent ahostsv4 api.example.test | head -n 1 | cut -d' ' -f1")
	b.wantCurl(
		"https://API.Example.test./ok", "200",
		"http://api.example.test.evil.test/", noSuchHost,
		"http://xapi.example.test/", noSuchHost,
		// The blocked name on the allowed one's address: by SNI, without, and by address.
		"--resolve blocked.test:443:"+standIn+" https://blocked.test/", tlsRefused,
		"-k -H 'Host: blocked.test' https://"+standIn+"/", tlsRefused,
		"--resolve blocked.test:80:"+standIn+" http://blocked.test/", "403",
		"-H 'Host: api.example.test' http://"+mocknet.Shared+"/", "403",
		"https://"+mocknet.Shared+"/", "403",
		"http://api.example.test:8080/", "403",
	)
	h.received("GET API.Example.test./ok")

	b.sh("echo " + mocknet.Other + " api.example.test >>/etc/hosts")
	b.wantCurl("http://api.example.test/", "403", "https://api.example.test/", tlsRefused)
	h.received()
	h.neverConnectedAt(mocknet.Other)
}

func TestFronting(t *testing.T) {
	h := startHosts(t)
	b := shared(t).allowing([]string{"good.test", "good.test:8443"})
	b.wantCurl(
		"--http1.1 -H 'Host: blocked.test' https://good.test/", "403",
		"--http2 -H 'Host: blocked.test' https://good.test/", "403",
		"-H 'Host: blocked.test' https://good.test:8443/", "403",
		"--http1.1 --request-target https://blocked.test/ https://good.test/", "403",
		"--http1.1 -X CONNECT --request-target good.test:443 https://good.test/", "403",
		"--http1.1 https://good.test/first --next -s -o /dev/null -w ' %{http_code} %{num_connects}' --http1.1 -H 'Host: blocked.test' https://good.test/", "200 403 0",
	)
	b.want(`python3 - <<'E'
import socket, ssl, time
def send(port, *parts):
    s = ssl.create_default_context().wrap_socket(socket.create_connection(("good.test", port)), server_hostname="good.test")
    try:
        for part in parts:
            s.sendall(part)
            time.sleep(.4)
        print(s.recv(12).decode() or "cut")
    except OSError:
        print("cut")
send(443, b"GET / HTTP/1.1\r\nHost: good.test\r\nHost: blocked.test\r\n\r\n")
send(8443, b"G", b"ET / HT", b"TP/1.1\r\nHost: blocked.test\r\n\r\n")
E`, "HTTP/1.1 400\ncut")
	h.received("GET good.test/first")

	b.wantCurl("-H 'Fastly-Host: x.test' -H 'X-Forwarded-Host: x.test' -H 'X_Forwarded_Host: x.test' -H 'Forwarded: host=x.test' -H 'X-Kept: y' --http2 http://good.test/", "200")
	if header := fmt.Sprint(h.take()[0].Header); strings.Contains(header, "x.test") || strings.Contains(header, "h2c") || !strings.Contains(header, "X-Kept") {
		t.Errorf("the host got %s", header)
	}
}

func TestAddressesAndDenials(t *testing.T) {
	h := startHosts(t)
	b := shared(t).allowing([]string{"*"}, "other.evil.test")
	b.wantCurl(
		"http://any.test/ok", "200",
		"http://closed.test/", "403",
		"http://mapped.test/", "403",
		"http://other.evil.test/", noSuchHost,
		"-H 'Host: other.evil.test' http://"+mocknet.Other+"/", "403",
		"http://missing.test/", "502",
		"https://impostor.any.test/", "502",
	)
	h.received("GET any.test/ok")
	h.neverConnectedAt(mocknet.Other)

	b.ok("egress", "set", b.Id, "--allow", "10.77.0.0/24", "--allow", mocknet.Closed, "--allow", "*.test", "--deny", mocknet.Other)
	b.wantCurl(
		"https://"+mocknet.Shared+"/ok", "200",
		"-H 'Host: any.test' http://"+mocknet.Shared+"/", "403",
		"http://"+mocknet.Closed+"/", "403",
		"http://other.test/", "403",
	)
	h.received("GET " + mocknet.Shared + "/ok")
	h.neverConnectedAt(mocknet.Other)
	h.neverConnectedAt(mocknet.Closed)
}

func TestNoOtherCarrier(t *testing.T) {
	h := startHosts(t)
	s := shared(t)
	b, neighbour := s.allowing([]string{"good.test", mocknet.Other}), s.create(&airlockv1.CreateSandboxRequest{})
	neighbour.start(&airlockv1.StartProcessRequest{Command: "python3 -m http.server 8000"})
	datagrams := must(net.ListenPacket("udp4", ":443"))(t)
	defer datagrams.Close()
	apiPort := s.Access.URL[strings.LastIndex(s.Access.URL, ":")+1:]

	// No socket here has a timeout, so one that hung would fail the test.
	b.want(`python3 - <<'E'
import socket, struct
HOST, GATEWAY = "`+mocknet.Other+`", "100.64.0.1"
def attempt(name, kind, address, data, family=socket.AF_INET, protocol=0):
    try:
        s = socket.socket(family, kind, protocol); s.connect(address); s.send(data)
        print(name, s.recv(99) or "refused")
    except OSError:
        print(name, "refused")
def lookup(server, kind, stream=False):
    query = struct.pack(">6H", 1, 256, 1, 0, 0, 0) + b"\x04data\x06denied\x04test\0" + struct.pack(">2H", kind, 1)
    s = socket.socket(type=socket.SOCK_STREAM if stream else socket.SOCK_DGRAM); s.connect((server, 53))
    s.send(struct.pack(">H", len(query)) * stream + query)
    return s.recv(99)[3 + 2 * stream] & 15
print([lookup(GATEWAY, 1), lookup(HOST, 16), lookup(HOST, 15, True)])
attempt("quic", socket.SOCK_DGRAM, (HOST, 443), b"x")
attempt("ipv6", socket.SOCK_STREAM, ("2001:db8::1", 80), b"x", socket.AF_INET6)
attempt("api", socket.SOCK_STREAM, (GATEWAY, `+apiPort+`), b"x\n")
attempt("neighbour", socket.SOCK_STREAM, ("100.64.0.2", 8000), b"x")
attempt("agent", socket.SOCK_STREAM, ("100.64.1.2", 7070), b"x\n")
ping = socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_ICMP); ping.sendto(b"\x08\0\xf7\xff\0\0\0\0", (HOST, 0))
print("icmp type", ping.recv(99)[20])
E`, "[3, 3, 3]\nquic refused\nipv6 refused\napi refused\nneighbour refused\nagent refused\nicmp type 3")
	b.sh("ip address add 100.64.9.9/32 dev eth0")
	b.wantCurl("-m 3 --interface 100.64.9.9 http://"+mocknet.Other+"/forged", "exit 28", "http://good.test/ok", "200")
	h.received("GET good.test/ok")
	equal(t, "names that the resolver saw", fmt.Sprint(mocks.Queried("data.denied.test"), mocks.Queried("good.test")), "false true")

	// Ours comes after any of the guest's would have.
	ours := must(net.Dial("udp4", mocknet.Other+":443"))(t)
	defer ours.Close()
	must(ours.Write([]byte("ours")))(t)
	first := make([]byte, 16)
	n, _, _ := datagrams.ReadFrom(first)
	equal(t, "first datagram", string(first[:n]), "ours")
}

func TestNarrowRulesExplainThemselves(t *testing.T) {
	h := startHosts(t)
	s := shared(t)
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--allow", "get, head HTTPS://API.test./repos/acme/*", "--allow", "Bücher.test", "--deny", "api.test/repos/acme/private")})
	contains(t, "rules", b.ok("get", b.Id), "GET,HEAD api.test:443/repos/acme/\nallow:    xn--bcher-kva.test\ndeny:     api.test/repos/acme/private/")
	b.wantCurl(
		"'https://api.test/repos/acme/x?token=hush'", "200",
		"http://xn--bcher-kva.test/", "200",
		"-d x https://api.test/repos/acme/x", "403",
		"-H 'X-HTTP-Method-Override: DELETE' https://api.test/repos/acme/x", "403",
		"--path-as-is https://api.test/repos/acme/../other", "403",
	)
	contains(t, "a refusal", b.sh("curl -s https://api.test/repos/acme/private/key"), `api.test: denied by the rule "api.test/repos/acme/private/"`)
	h.received("GET api.test/repos/acme/x?token=hush", "GET xn--bcher-kva.test/")

	out := b.json("POST", b.path("/exec"), `{"command": "getent hosts pypi.test"}`)
	contains(t, "the result", fmt.Sprint(out["refused"]), "allow:pypi.test")
	equal(t, "the next result", len(b.exec(&airlockv1.ExecRequest{Command: "true"}).Refused), 0)
	r := b.cli("exec", b.Id, "--", "bash", "-c", "getent hosts files.test; curl -so /dev/null api.test:8080")
	contains(t, "the CLI", r.stderr, "run: airlock egress allow "+b.Id+" files.test api.test:8080")
	contains(t, "the CLI, for a sandbox that is gone", s.cli("run", "--", "getent", "hosts", "files.test").stderr, "add --allow files.test")
	contains(t, "a bad rule", s.cli("create", "--allow", "ex*mple.test").stderr, "a star stands for whole labels")

	follower := b.Command(b.ctx, "egress", "log", b.Id, "--follow")
	followed := bufio.NewScanner(must(follower.StdoutPipe())(t))
	check(t, follower.Start())
	b.curl("http://late.test/")
	for followed.Scan() && !strings.Contains(followed.Text(), "late.test") {
	}
	contains(t, "followed", followed.Text(), "refused dns")
	b.ok("rm", b.Id)
	for followed.Scan() {
	}
	check(t, follower.Wait())

	log := b.logLines("late.test")
	contains(t, "the log, after the sandbox", log, "allowed https GET api.test:443/repos/acme/x 200 sent=0 received=19")
	contains(t, "the log", log, "refused https POST api.test:443/repos/acme/x 403 (no rule allows POST")
	equal(t, "a query in the log", strings.Contains(log, "hush"), false)
}

func TestChangedRulesCloseConnections(t *testing.T) {
	h := startHosts(t)
	h.HandleFunc("/endless", func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	echoServer(t, must(net.Listen("tcp4", ":5432"))(t))
	b := shared(t).allowing([]string{"web.test", "db.test:5432", "kept.test:5432"})
	in, client := b.inside()
	endless := must(client.Get("https://web.test/endless"))(t)
	dropped, kept := must(in.Dial(b.ctx, "tcp", "db.test:5432"))(t), must(in.Dial(b.ctx, "tcp", "kept.test:5432"))(t)
	defer kept.Close()
	must(io.ReadFull(dropped, make([]byte, 3)))(t)

	b.json("PATCH", b.path(""), `{"egress": {"allow": ["web.test/other", "kept.test:5432", "new.test"]}}`)
	if _, err := io.ReadAll(endless.Body); err == nil {
		t.Error("an answer that was cut looks whole")
	}
	if _, err := io.ReadAll(dropped); err == nil {
		t.Error("a connection that was cut looks ended")
	}
	must(io.WriteString(kept, "still\n"))(t)
	check(t, kept.(*net.TCPConn).CloseWrite())
	equal(t, "the connection that is still allowed", string(must(io.ReadAll(kept))(t)), "hi\nstill\nbye\n")
	b.wantCurl("http://new.test/", "200")
}

func TestConnectionsAreBoundedPerSandbox(t *testing.T) {
	startHosts(t)
	s := shared(t)
	b, neighbour := s.allowing([]string{"good.test"}), s.allowing([]string{"good.test"})
	b.want(fmt.Sprint(`python3 -c 'import socket
address = socket.gethostbyname("good.test"), 80
for i in range(`, scaled(1000), `): socket.create_connection(address).close()
print("done")'`), "done")
	b.wantCurl("http://good.test/", "200")

	in, _ := b.inside()
	address := b.sh("getent ahostsv4 good.test | head -n 1 | cut -d' ' -f1") + ":80"
	for range 520 {
		if conn, err := in.Dial(b.ctx, "tcp", address); err == nil {
			defer conn.Close()
		}
	}
	b.logLines("too many connections")
	neighbour.wantCurl("http://good.test/", "200")
}

func TestEgressThroughFaults(t *testing.T) {
	beside(t)
	h := startHosts(t)
	tunnels := make(chan string, 100)
	proxy := must(net.Listen("tcp4", "127.0.0.1:0"))(t)
	defer proxy.Close()
	go func() {
		_ = http.Serve(proxy, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			tunnels <- r.Method + " " + r.Host + " " + r.Header.Get("Proxy-Authorization")
			if r.Method != http.MethodConnect || strings.HasSuffix(r.Host, ":80") {
				w.WriteHeader(map[bool]int{true: http.StatusForbidden, false: http.StatusAccepted}[r.Method == http.MethodConnect])
				return
			}
			host, err := net.Dial("tcp4", r.Host)
			guest, _, _ := http.NewResponseController(w).Hijack()
			defer guest.Close()
			if err == nil {
				_, _ = io.WriteString(guest, "HTTP/1.1 200 OK\r\n\r\n")
				go func() { _, _ = io.Copy(host, guest); host.Close() }()
				_, _ = io.Copy(guest, host)
			}
		}))
	}()
	s := private(t, "AIRLOCK_EGRESS_PROXY=http://u:p@"+proxy.Addr().String(), "AIRLOCK_APPROVAL_WAIT=1s")
	s.setSecret("KEY", value, "--host", "other.api.test")
	b := s.own(&airlockv1.Sandbox{Id: s.ok("create", "--allow", "first.test", "--allow", "good.test", "--secret", "KEY")})
	b.sh("getent hosts first.test; getent ahostsv4 good.test | head -n 1 | sed 's/ .*/ good.test/' >>/etc/hosts")
	const withSecret = `-H "Authorization: $KEY" https://other.api.test/`
	b.wantCurl("https://good.test/", "200", withSecret, "200")
	equal(t, "the gateway's tunnel", <-tunnels, "CONNECT "+mocknet.Shared+":443 Basic dTpw")
	equal(t, "the broker's tunnel", <-tunnels, "CONNECT "+mocknet.Other+":443 Basic dTpw")
	b.wantCurl("-d x http://good.test/", "202")
	equal(t, "plain HTTP, where port 80 gets no tunnel", <-tunnels+", "+<-tunnels,
		"CONNECT "+mocknet.Shared+":80 Basic dTpw, POST "+mocknet.Shared+" Basic dTpw")

	s.ok("update", b.Id, "--ask")
	contains(t, "a request that no one approves", b.sh("curl -s https://unasked.test/"), "not approved in time")

	for _, service := range []string{"worker", "egress", "broker"} {
		s.crash(service)
		eventually(t, "a cached name works after a restart of the "+service, func() bool { return b.curl("https://good.test/") == "200" })
		eventually(t, "the secret works", func() bool { return b.curl(withSecret) == "200" })
	}

	// A broker that cannot read its key cannot start again.
	keys := s.Home + "/broker/master-keys.json"
	check(t, os.Rename(keys, keys+".away"))
	must(s.Service("broker"))(t).Kill()
	h.take()
	contains(t, "with the broker down", b.sh("curl -s "+withSecret), "the secrets broker did not answer")
	b.wantCurl("https://good.test/goes-on", "200")
	h.received("GET good.test/goes-on")
	check(t, os.Rename(keys+".away", keys))
	eventually(t, "the secret works again", func() bool { return b.curl(withSecret) == "200" })

	// A client that knows only the old root, and a guest that is given the new one.
	in, oldClient := b.inside()
	issuers := func() int {
		conn := tls.Client(must(in.Dial(b.ctx, "tcp", "good.test:443"))(t), &tls.Config{ServerName: "good.test", InsecureSkipVerify: true})
		defer conn.Close()
		check(t, conn.Handshake())
		return len(conn.ConnectionState().PeerCertificates) - 1
	}
	rootsInGuest := func() string { return b.sh("cat /etc/airlock/roots.pem") }
	s.ok("egress", "rotate-ca")
	eventually(t, "the new root signs, and the guest has both", func() bool { return issuers() == 2 && strings.Count(rootsInGuest(), "BEGIN") == 2 })
	must(oldClient.Get("https://good.test/"))(t).Body.Close()
	b.wantCurl("https://good.test/", "200")

	s.ok("egress", "rotate-ca", "--overlap", "0s")
	eventually(t, "only the newest root is left", func() bool { return issuers() == 1 && strings.Count(rootsInGuest(), "BEGIN") == 1 })
	oldClient.CloseIdleConnections()
	if _, err := oldClient.Get("https://good.test/"); err == nil {
		t.Error("a retired root still works")
	}
	b.wantCurl("https://good.test/", "200")
	s.allowing([]string{"good.test"}).wantCurl("https://good.test/", "200")
}
