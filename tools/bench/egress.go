package main

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/mocknet"
)

const bulkMiB = 128

// writeBulk is a mock host's large answer.
func writeBulk(w io.Writer) {
	piece := make([]byte, mib)
	for range bulkMiB {
		_, _ = w.Write(piece) // The client notices a short body.
	}
}

// egress calls a mock host from inside a sandbox's namespace, with a native
// client, so that emulation hides nothing.
func (b *bench) egress(ctx context.Context) error {
	server, err := b.mocks.Serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/bulk" {
			_, _ = io.WriteString(w, "ok")
			return
		}
		writeBulk(w)
	}), func(string) {})
	if err != nil {
		return err
	}
	defer server.Close()
	c := b.stack.Client
	_, err = c.SetSecret(ctx, &airlockv1.SetSecretRequest{Name: "BENCH", Value: "a-value-to-insert", Hosts: []string{"bench.test"}})
	if err = errors.Join(err, b.stack.FillPool(ctx, 0)); err != nil {
		return err
	}
	sb, err := c.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{Secrets: map[string]string{"KEY": "BENCH"}})
	if err != nil {
		return err
	}
	inside, err := b.stack.Inside(ctx, sb.Id)
	if err != nil {
		return err
	}
	defer inside.Close()

	through := &http.Transport{DialContext: inside.Dial, TLSClientConfig: inside.TLS}
	direct := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: b.mocks.Roots}, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", mocknet.Shared+":443")
	}}
	ways := []way{{direct, "none", ""}, {through, "none", ""}, {through, credential.Placeholder("BENCH"), ""}}
	times, err1 := takeTurns(ctx, ways, "/", 2000)
	bulk, err2 := takeTurns(ctx, ways[:2], "/bulk", 40)
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	base := b.report.add("HTTPS request, direct", "ms", times[0])
	b.report.atMost("request: gateway - direct, ms", b.report.add("HTTPS request, through the egress gateway", "ms", times[1])-base, 1)
	b.report.atMost("request with a secret - direct, ms", b.report.add("HTTPS request, with a secret", "ms", times[2])-base, 2)
	for _, samples := range bulk {
		for i, ms := range samples {
			samples[i] = bulkMiB / ms * 1000
		}
	}
	rate := b.report.add("TLS download, direct", "MiB/s", bulk[0])
	b.report.atLeast("TLS download: gateway / direct", b.report.add("TLS download, through the egress gateway", "MiB/s", bulk[1])/rate, 0.6)
	return b.remove(ctx, sb)
}

type way struct {
	transport     *http.Transport
	authorization string
	// folder goes before each path.
	folder string
}

// takeTurns times requests on kept connections. The first round only opens them.
func takeTurns(ctx context.Context, ways []way, path string, rounds int) ([][]float64, error) {
	times := make([][]float64, len(ways))
	for round := range rounds + 1 {
		for i, w := range ways {
			req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "https://bench.test"+w.folder+path, nil)
			if w.authorization != "" {
				req.Header.Set("Authorization", w.authorization)
			}
			start := time.Now()
			resp, err := w.transport.RoundTrip(req)
			if err != nil {
				return nil, err
			}
			_, err = io.Copy(io.Discard, resp.Body)
			if resp.Body.Close(); err != nil || resp.StatusCode != http.StatusOK {
				return nil, errors.Join(errors.New(resp.Status), err)
			}
			if round > 0 {
				times[i] = append(times[i], millisSince(start))
			}
		}
	}
	return times, nil
}
