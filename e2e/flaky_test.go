package e2e

import (
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
)

// flakyProxy stands between a client and the gateway, and breaks connections at the worst moments.
type flakyProxy struct {
	gateway *httputil.ReverseProxy
	// seen has the idempotency keys of all requests so far.
	seen sync.Map
	// cuts counts those in streams. Each comes four times as late as the last, so that a client gets on.
	cuts, lostAnswers atomic.Int64
}

var errCut = errors.New("cut by the test")

// throughFlakyProxy returns the proxy and its URL.
func (s *stack) throughFlakyProxy() (*flakyProxy, string) {
	p := &flakyProxy{gateway: httputil.NewSingleHostReverseProxy(must(url.Parse(s.Access.URL))(s.t))}
	p.gateway.FlushInterval = -1
	p.gateway.ErrorLog = log.New(io.Discard, "", 0)
	p.gateway.ErrorHandler = func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }
	p.gateway.ModifyResponse = p.cutAnswer
	server := httptest.NewServer(p)
	s.t.Cleanup(server.Close)
	return p, server.URL
}

// ServeHTTP fails the first try of each mutation: a large one on its way there, and any other after its effect.
func (p *flakyProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	key := r.Header.Get("Idempotency-Key")
	if _, repeated := p.seen.LoadOrStore(key, true); repeated || key == "" {
		p.gateway.ServeHTTP(w, r)
		return
	}
	r.Body = cutAfter(r.Body, 100_000, func() {})
	p.lostAnswers.Add(1)
	p.gateway.ServeHTTP(lostAnswer{httptest.NewRecorder()}, r)
	panic(http.ErrAbortHandler)
}

// lostAnswer breaks the connection once the gateway has begun to answer.
type lostAnswer struct{ http.ResponseWriter }

func (lostAnswer) WriteHeader(int) { panic(http.ErrAbortHandler) }

func (p *flakyProxy) cutAnswer(resp *http.Response) error {
	if !strings.HasPrefix(resp.Header.Get("Content-Type"), "application/json") {
		resp.Body = cutAfter(resp.Body, 1000<<(2*p.cuts.Load()), func() { p.cuts.Add(1) })
	}
	return nil
}

// cutAfter fails a body that has more than n bytes, once it has given that many.
func cutAfter(body io.ReadCloser, n int64, onCut func()) io.ReadCloser {
	return &cutBody{ReadCloser: body, left: n, onCut: onCut}
}

type cutBody struct {
	io.ReadCloser
	left  int64
	onCut func()
}

func (b *cutBody) Read(p []byte) (int, error) {
	if b.left == 0 {
		b.onCut()
		return 0, errCut
	}
	n, err := b.ReadCloser.Read(p[:min(int64(len(p)), b.left)])
	b.left -= int64(n)
	return n, err
}
