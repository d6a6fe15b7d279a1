// Package preview serves a sandbox's ports over HTTP. What it passes on either way is hostile.
package preview

import (
	"context"
	"encoding/json"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/outbound"
)

const maxHeaderBytes = 256 << 10

var inertHeaders = []string{"Content-Type", "Content-Length", "Content-Encoding", "Connection", "Upgrade", "Sec-Websocket-Accept", "Sec-Websocket-Protocol", "Sec-Websocket-Extensions"}

// MakeInert is for a guest's bytes on the origin of the console: no browser runs them, and no cache keeps them.
func MakeInert(h http.Header) {
	h.Set("Content-Security-Policy", "sandbox")
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Cache-Control", "no-store")
}

// Proxy opens a connection for each request, so that each is checked, and wakes its sandbox.
type Proxy struct {
	API *client.Client
	// PublicKey gives what stands for a key where the port is public.
	PublicKey func(sandbox string, port int32) string
}

// Serve passes one request on. Unless it came to the preview's own host, the answer is made inert.
func (p *Proxy) Serve(w http.ResponseWriter, r *http.Request, sandbox string, port int32, ownHost bool) {
	if ownHost && keepToken(w, r) {
		return
	}
	var conn *client.PortConn
	var err error
	var keyless bool
	public := p.PublicKey(sandbox, port)
	for _, key := range append(keysOf(r), public) {
		keyless = key == public
		conn, err = p.API.DialPort(metadata.AppendToOutgoingContext(r.Context(), "authorization", "Bearer "+key), sandbox, port)
		if !denied(err) {
			break
		}
	}
	if err != nil {
		refuse(w, sandbox, err, keyless)
		return
	}
	defer conn.Close()
	(&httputil.ReverseProxy{
		Transport: &http.Transport{
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return netConn{conn}, nil },
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeaderBytes,
		},
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery = "http", "sandbox", queryWithoutToken(r)
			p.Out.URL.Opaque = pathAsSent(r)
			p.SetXForwarded()
			dropCredentials(p.Out.Header)
		},
		ModifyResponse: func(resp *http.Response) error {
			if confineCookies(resp.Header); !ownHost {
				maps.DeleteFunc(resp.Header, func(name string, _ []string) bool { return !slices.Contains(inertHeaders, name) })
				MakeInert(resp.Header)
			}
			return checkRedirect(r, resp)
		},
		ErrorHandler:  func(w http.ResponseWriter, _ *http.Request, err error) { refuse(w, sandbox, err, keyless) },
		FlushInterval: -1, ErrorLog: outbound.Quiet,
	}).ServeHTTP(w, r)
}

// pathAsSent is "" where Go's own spelling must do. Go spells a whole path anew if any byte of it wants an escape.
func pathAsSent(r *http.Request) string {
	// Two slashes would be taken for the start of a host.
	if path := r.URL.RawPath; strings.HasPrefix(path, "/") && !strings.HasPrefix(path, "//") {
		return path
	}
	return ""
}

func denied(err error) bool { return apierr.Unauthenticated.Has(err) || apierr.Forbidden.Has(err) }

// Gone is what E2B's SDKs look for in the answer from a sandbox that does not run.
const Gone = "The sandbox was not found"

// IsGone reports whether an error means that.
func IsGone(err error) bool {
	return apierr.NoSandbox.Has(err) || apierr.NotRunning.Has(err) || apierr.SandboxEnded.Has(err) || apierr.SandboxSuspended.Has(err)
}

// refuse answers in the form that those SDKs read. An error may name the tenant, its quota or
// a worker, so a keyless visitor gets none of its text.
func refuse(w http.ResponseWriter, sandbox string, err error, keyless bool) {
	status, message, detail := http.StatusBadGateway, "The sandbox's server did not answer", apierr.Message(err)
	if keyless {
		detail = "try again later"
	}
	switch kind, _ := apierr.KindOf(err); {
	case denied(err):
		status, message, detail = http.StatusForbidden, "This preview is private, or does not exist", "`airlock preview ID PORT` prints a link that opens it"
	case IsGone(err):
		message = Gone
	case kind == apierr.PortClosed:
		message = "The sandbox is running, but the port is not open"
	case kind.HTTP == http.StatusTooManyRequests:
		// A link with a port's token is given to outsiders too.
		status, message, detail = kind.HTTP, "The sandbox is busy", "try again shortly"
		w.Header().Set("Retry-After", "1")
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"code": status, "message": message, "detail": detail, "sandboxId": sandbox})
}

// netConn has no deadlines, which a Transport never sets. It ends with its request.
type netConn struct{ *client.PortConn }

func (netConn) LocalAddr() net.Addr              { return new(net.TCPAddr) }
func (netConn) RemoteAddr() net.Addr             { return new(net.TCPAddr) }
func (netConn) SetDeadline(time.Time) error      { return http.ErrNotSupported }
func (netConn) SetReadDeadline(time.Time) error  { return http.ErrNotSupported }
func (netConn) SetWriteDeadline(time.Time) error { return http.ErrNotSupported }
