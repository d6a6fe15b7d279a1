package outbound

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/policy"
)

// MaxHeaderBytes bounds the head of a request or of an answer.
const MaxHeaderBytes = 256 << 10

// Quiet is for net/http, whose complaints about peers could quote anything.
var Quiet = log.New(io.Discard, "", 0)

// ParseTarget reads host:port, in any spelling.
func ParseTarget(hostPort string) (t policy.Target, ok bool) {
	host, portText, err1 := net.SplitHostPort(hostPort)
	port, err2 := strconv.ParseUint(portText, 10, 16)
	if t.Addr, _ = netip.ParseAddr(host); !t.Addr.IsValid() {
		if t.Name, ok = policy.Name(host); !ok {
			return t, false
		}
	}
	t.Port = uint16(port)
	return t, err1 == nil && err2 == nil
}

// DialFunc opens a connection for a transport.
type DialFunc func(ctx context.Context, network, address string) (net.Conn, error)

const maxDials = 256

// Bounded refuses a dial while too many are under way. A transport goes on with
// one after its request has been cancelled, so requests do not bound them.
func Bounded(dial DialFunc) DialFunc {
	var dials atomic.Int32
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		defer dials.Add(-1)
		if dials.Add(1) > maxDials {
			return nil, &RefusedError{"too many connections are being opened"}
		}
		return dial(ctx, network, address)
	}
}

// Transports speak the guest's version of HTTP upstream, where the host has it.
type Transports struct{ h1, h2, cleartextH2 *http.Transport }

// NewTransports makes pools of connections that dial fills.
func NewTransports(config *tls.Config, dial DialFunc) *Transports {
	transport := func(choose func(*http.Protocols)) *http.Transport {
		t := &http.Transport{
			DialContext: dial, TLSClientConfig: config.Clone(), Protocols: new(http.Protocols), DisableCompression: true,
			MaxIdleConns: 64, MaxIdleConnsPerHost: 32, IdleConnTimeout: 30 * time.Second, TLSHandshakeTimeout: dialDeadline,
			ExpectContinueTimeout: time.Second, MaxResponseHeaderBytes: MaxHeaderBytes,
			HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: windowBytes, MaxReadFrameSize: maxFrameBytes},
		}
		choose(t.Protocols)
		return t
	}
	return &Transports{
		h1:          transport(func(p *http.Protocols) { p.SetHTTP1(true) }),
		h2:          transport(func(p *http.Protocols) { p.SetHTTP1(true); p.SetHTTP2(true) }),
		cleartextH2: transport(func(p *http.Protocols) { p.SetUnencryptedHTTP2(true) }),
	}
}

// ProxyPlainHTTP is the Dialer's method of that name. HTTP/2 in the clear always needs a tunnel.
func (t *Transports) ProxyPlainHTTP(d *Dialer, rules func() *policy.Policy, dialProxy DialFunc) {
	d.ProxyPlainHTTP(t.h1, rules, dialProxy)
}

// RoundTrip implements http.RoundTripper.
func (t *Transports) RoundTrip(r *http.Request) (*http.Response, error) {
	switch {
	case r.ProtoMajor != 2:
		return t.h1.RoundTrip(r)
	case r.URL.Scheme == "http":
		return t.cleartextH2.RoundTrip(r)
	default:
		return t.h2.RoundTrip(r)
	}
}

// CloseIdleConnections empties the pools.
func (t *Transports) CloseIdleConnections() {
	for _, transport := range []*http.Transport{t.h1, t.h2, t.cleartextH2} {
		transport.CloseIdleConnections()
	}
}

// Hop says where to send a request.
type Hop struct {
	Transport       http.RoundTripper
	Scheme, Address string
	// Account is charged for the answer's head, and for bodies that are not being read.
	Account budget.Account
	// Rewrite sees the request as it will be sent, and Answer the answer.
	Rewrite func(*http.Request)
	Answer  func(*http.Response) error
	// Fail answers a request that got no answer.
	Fail func(error)
}

// Forward passes a request on and its answer back, unchanged and unbuffered.
func Forward(w http.ResponseWriter, r *http.Request, hop Hop) {
	_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is.
	if r.ProtoMajor == 2 {
		r.Body = chargeStalls(r.Context(), hop.Account, r.Body, r.ContentLength)
	}
	(&httputil.ReverseProxy{
		Transport: hop.Transport, FlushInterval: -1, BufferPool: buffers{}, ErrorLog: Quiet,
		Rewrite: func(pr *httputil.ProxyRequest) {
			pr.Out.URL = exactURL(pr.In, hop)
			// These are the guest's to send, and ReverseProxy has dropped them.
			for _, name := range []string{"X-Forwarded-For", "X-Forwarded-Proto"} {
				if values := pr.In.Header[name]; values != nil {
					pr.Out.Header[name] = values
				}
			}
			pr.Out.Trailer = pr.In.Trailer // Filled in as the body ends.
			hop.Rewrite(pr.Out)
		},
		ModifyResponse: func(resp *http.Response) error {
			if err := chargeAnswer(hop.Account, resp); err != nil {
				return err
			}
			// Or net/http would make them up.
			for _, name := range []string{"Content-Type", "Date"} {
				if resp.Header[name] == nil {
					w.Header()[name] = nil
				}
			}
			return hop.Answer(resp)
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) { hop.Fail(err) },
	}).ServeHTTP(finalOnly{w}, r)
}

// finalOnly drops early answers such as 103, whose headers no Hop gets to see.
type finalOnly struct{ http.ResponseWriter }

func (w finalOnly) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// FlushError leaves a gRPC answer that is all headers to go as one frame. Sent
// ahead of its end, it would lose its status.
func (w finalOnly) FlushError() error {
	if w.Header().Get("Grpc-Status") != "" {
		return nil
	}
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w finalOnly) WriteHeader(status int) {
	if status == http.StatusContinue {
		clear(w.Header())
	}
	if status >= http.StatusOK || status == http.StatusContinue {
		w.ResponseWriter.WriteHeader(status)
	}
}

// Seen is a request as rules see it, and as Forward sends it.
func Seen(r *http.Request) policy.Request {
	path, _, _ := strings.Cut(r.RequestURI, "?")
	if r.URL.IsAbs() || strings.HasPrefix(path, "//") {
		path = cmp.Or(r.URL.EscapedPath(), "/")
	}
	return policy.Request{Method: r.Method, Path: path}
}

// exactURL keeps the very bytes of the path, which url.URL would encode anew.
func exactURL(r *http.Request, hop Hop) *url.URL {
	u := &url.URL{Scheme: hop.Scheme, Host: hop.Address, Path: r.URL.Path, RawPath: r.URL.RawPath, RawQuery: r.URL.RawQuery, ForceQuery: r.URL.ForceQuery}
	if path := Seen(r).Path; !strings.HasPrefix(path, "//") {
		u.Opaque = path
	}
	return u
}

// Refuse answers in Airlock's own name: 403 for a refusal, and 502 for a failure.
func Refuse(w http.ResponseWriter, host string, err error) {
	header, status, verb := credential.FailedHeader, http.StatusBadGateway, "could not reach"
	if refusal, ok := errors.AsType[*RefusedError](err); ok {
		header, status, verb, err = credential.RefusedHeader, http.StatusForbidden, "refused", refusal
	}
	reason := Printable(err.Error())
	w.Header().Set(header, reason)
	http.Error(w, fmt.Sprintf("Airlock %s %s: %s", verb, host, reason), status)
}

// Printable makes text that a host may have chosen fit for a header, or for the record.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '?'
		}
		return r
	}, text)
}

// RoundTripFunc is an http.RoundTripper.
type RoundTripFunc func(*http.Request) (*http.Response, error)

// RoundTrip implements http.RoundTripper.
func (f RoundTripFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

type buffers struct{}

const bufferBytes = 64 << 10

var bufferPool = sync.Pool{New: func() any { return new([bufferBytes]byte) }}

func (buffers) Get() []byte  { return bufferPool.Get().(*[bufferBytes]byte)[:] }
func (buffers) Put(b []byte) { bufferPool.Put((*[bufferBytes]byte)(b)) }
