package outbound

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/policy"
)

// strictProxy tunnels nothing, answers every request itself, and notes each as it came.
func strictProxy(t *testing.T) (address string, heard chan string) {
	listener, err := net.Listen("tcp4", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	heard = make(chan string, 100)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			var wire strings.Builder
			r, err := http.ReadRequest(bufio.NewReader(io.TeeReader(conn, &wire)))
			if err != nil {
				conn.Close()
				continue
			}
			body, _ := io.ReadAll(r.Body)
			lines := strings.Split(wire.String(), "\r\n")
			heard <- strings.TrimSpace(fmt.Sprintf("%s %s %s %s", r.Method, r.RequestURI, lines[1], body))
			status := "200 OK"
			switch {
			case r.Header.Get("Proxy-Authorization") != "Basic dTpw":
				status = "407 Who"
			case r.Method == http.MethodConnect:
				status = "403 No"
			case r.URL.Path == "/broken":
				status = "503 Broken\r\nX-Squid-Error: ERR_CONNECT_FAIL"
			}
			fmt.Fprintf(conn, "HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: 0\r\n\r\n", status)
			conn.Close()
		}
	}()
	return listener.Addr().String(), heard
}

// The addresses are only ever named to the proxy, which is on loopback.
func TestPlainHTTPNeedsNoTunnel(t *testing.T) {
	const tunnel = "CONNECT 11.0.0.1:80 Host: 11.0.0.1:80|"
	for names, steps := range map[string][]string{
		"": {
			"POST http://a.test/x?y", tunnel + "POST http://11.0.0.1/x?y Host: a.test body|200",
			"GET http://mixed.test/", tunnel + "GET http://11.0.0.1/ Host: mixed.test|200",
			"GET http://private.test/", "refused",
			"TRACE http://a.test/", tunnel + "refused",
			"GET http://a.test/broken", tunnel + "GET http://11.0.0.1/broken Host: a.test|the upstream proxy answered 503",
		},
		"HTTP": {
			"GET http://a.test:8080/", "GET http://a.test:8080/ Host: a.test:8080|200",
			"GET http://mixed.test/", "refused",
			"GET http://unknown.test/", "no such host",
			"GET https://a.test/", "CONNECT 11.0.0.1:443 Host: 11.0.0.1:443|the upstream proxy answered 403",
		},
		"always": {
			"GET http://unknown.test/", "GET http://unknown.test/ Host: unknown.test|200",
			"GET https://unknown.test/", "CONNECT unknown.test:443 Host: unknown.test:443|the upstream proxy answered 403",
			"GET http://localhost/", "refused",
			"GET https://intranet/", "refused",
		},
	} {
		address, heard := strictProxy(t)
		t.Setenv("AIRLOCK_EGRESS_PROXY", "http://u:p@"+address)
		t.Setenv("AIRLOCK_EGRESS_PROXY_NAMES", names)
		d, err := FromEnv()
		if err != nil {
			t.Fatal(err)
		}
		d.lookUp = func(ctx context.Context, network, name string) ([]netip.Addr, error) {
			if names == "always" {
				t.Errorf("%s was resolved", name)
			}
			known := map[string]string{"a.test.": "11.0.0.1", "private.test.": "10.0.0.1", "mixed.test.": "10.0.0.1 11.0.0.1"}
			return resolving(known[name], 0)(ctx, network, name)
		}
		client := d.NewClient(new(policy.Policy), time.Minute)
		for i := 0; i < len(steps); i += 2 {
			outcome := try(t, client, steps[i])
			var got []string
			for len(heard) > 0 {
				got = append(got, <-heard)
			}
			if got := strings.Join(append(got, outcome), "|"); got != steps[i+1] {
				t.Errorf("with names %q, %s:\ngot  %s\nwant %s", names, steps[i], got, steps[i+1])
			}
		}
	}
}

func try(t *testing.T, client *http.Client, request string) (outcome string) {
	method, url, _ := strings.Cut(request, " ")
	var body io.Reader
	if method == http.MethodPost {
		r, w := io.Pipe() // Unlike a string, it cannot be read once it is closed.
		go func() {
			_, _ = io.WriteString(w, "body")
			w.Close()
		}()
		body = r
	}
	r, _ := http.NewRequestWithContext(t.Context(), method, url, body)
	resp, err := client.Do(r)
	switch {
	case IsRefusal(err):
		return "refused"
	case err != nil:
		return WithoutURL(err).Error()
	}
	resp.Body.Close()
	return fmt.Sprint(resp.StatusCode)
}
