package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	otlpmetrics "go.opentelemetry.io/proto/slim/otlp/collector/metrics/v1"
	otlptraces "go.opentelemetry.io/proto/slim/otlp/collector/trace/v1"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/mocknet"
)

// collector takes OTLP over HTTP.
type collector struct {
	// spans has "trace service name", and metrics their names.
	spans, metrics sync.Map
}

func (c *collector) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	var traces otlptraces.ExportTraceServiceRequest
	var metrics otlpmetrics.ExportMetricsServiceRequest
	_ = proto.Unmarshal(body, map[string]proto.Message{"/v1/traces": &traces, "/v1/metrics": &metrics}[r.URL.Path])
	for _, resource := range traces.ResourceSpans {
		for _, attribute := range resource.Resource.Attributes {
			for _, span := range resource.ScopeSpans[0].Spans {
				if attribute.Key == "service.name" {
					c.spans.Store(fmt.Sprintf("%x %s %s", span.TraceId, attribute.Value.GetStringValue(), span.Name), true)
				}
			}
		}
	}
	for _, resource := range metrics.ResourceMetrics {
		for _, scope := range resource.ScopeMetrics {
			for _, metric := range scope.Metrics {
				c.metrics.Store(metric.Name, true)
			}
		}
	}
}

func TestOperating(t *testing.T) {
	h, c, dir := startHosts(t), new(collector), t.TempDir()
	otlp := httptest.NewServer(c)
	t.Cleanup(otlp.Close)
	certify := func() *authority.Authority {
		a := must(authority.Parse(must(authority.Generate())(t)))(t)
		check(t, errors.Join(os.WriteFile(dir+"/ca.pem", a.RootPEM(), 0o600), os.WriteFile(dir+"/tls.pem", must(a.ServerPair([]string{"127.0.0.1"}))(t), 0o600)))
		return a
	}
	certify()
	const metricsPort = 19400
	s := private(t, "OTEL_EXPORTER_OTLP_ENDPOINT="+otlp.URL, "OTEL_BSP_SCHEDULE_DELAY=100", "OTEL_METRIC_EXPORT_INTERVAL=1000",
		fmt.Sprint("AIRLOCK_METRICS_LISTEN=127.0.0.1:", metricsPort), "AIRLOCK_LOG_FORMAT=json", "AIRLOCK_TLS_CERT_FILE="+dir+"/tls.pem",
		"AIRLOCK_SANDBOX_DISK_RATE=4M", "AIRLOCK_SANDBOX_NETWORK_RATE=1M")
	check(t, s.FillPool(s.ctx, 1))
	const trace = "0af7651916cd43dd8448eb211c80319c"
	made := s.json("POST", "/v1/sandboxes", `{"egress": {"allow": ["api.test"]}}`, "Traceparent", "00-"+trace+"-b7ad6b7169203331-01")
	b := s.own(&airlockv1.Sandbox{Id: made["id"].(string)})

	t.Run("one trace follows a create", func(t *testing.T) {
		for _, span := range []string{
			"gateway gateway.CreateSandbox", "scheduler CreateSandbox", "scheduler place", "scheduler nats.start", "worker worker.start", "worker vmm.resume",
		} {
			eventually(t, "it has "+span, func() bool { _, ok := c.spans.Load(trace + " airlock-" + span); return ok })
		}
	})

	t.Run("usage and events", func(t *testing.T) {
		b := b.in(t)
		measure := func() *airlockv1.Usage {
			return must(b.Client.GetUsage(b.ctx, &airlockv1.GetUsageRequest{SandboxId: b.Id}))(t)
		}
		before := measure()
		b.sh("head -c 32M /dev/zero >/dev/shm/f; head -c 2M /dev/urandom >/root/f; sync")
		after := measure()
		equal(t, "what grew", fmt.Sprint(after.CpuTime.AsDuration() > before.CpuTime.AsDuration(),
			after.MemoryBytes-before.MemoryBytes >= 24<<20, after.DiskBytes-before.DiskBytes >= 2<<20), "true true true")
		b.pause()
		b.suspend()
		equal(t, "suspended, it only stores", fmt.Sprint(measure().MemoryBytes, measure().StoredBytes > 0), "0 true")
		contains(t, "usage", b.ok("usage", b.Id), "STORED")
		b.resume()
		equal(t, "events", fmt.Sprint(b.history()), "[CREATED PAUSED SUSPENDED RESUMED]")
		contains(t, "events", b.ok("events", b.Id), "suspended")
	})

	// A limit gives a least time, which a slow machine cannot undercut.
	t.Run("rates hold, also after a resume", func(t *testing.T) {
		b := b.in(t)
		h.HandleFunc("/large", func(w http.ResponseWriter, r *http.Request) {
			if n, _ := io.Copy(io.Discard, r.Body); n == 0 {
				_, _ = w.Write(make([]byte, 2<<20))
			}
		})
		for _, script := range []string{
			"dd if=/dev/zero of=/root/g bs=1M count=16 oflag=direct status=none",
			"curl -sf -o /dev/null http://api.test/large & curl -sf -o /dev/null http://api.test/large; wait $!",
			"head -c 4M /dev/zero | curl -sf --data-binary @- http://api.test/large",
		} {
			began := time.Now()
			if b.sh(script); time.Since(began) < 2500*time.Millisecond {
				t.Errorf("%s: it took only %s", script, time.Since(began))
			}
		}
	})

	t.Run("metrics and logs", func(t *testing.T) {
		b := b.in(t)
		b.wantCurl("https://evil.test/", "exit 6")
		var all string
		for port := metricsPort; port < metricsPort+5; port++ {
			resp := must(http.Get(fmt.Sprintf("http://127.0.0.1:%d/metrics", port)))(t)
			all += string(must(io.ReadAll(resp.Body))(t))
			resp.Body.Close()
		}
		for _, line := range []string{
			`airlock_phase_duration_seconds_count{outcome="OK",phase="gateway.CreateSandbox"} 1`, `phase="vmm.restore"`, `airlock_creates_total{pool="hit"} 1`,
			`airlock_sandboxes{state="running"} 1`, `airlock_fleet_used{resource="memory_mib"}`, `airlock_fleet_capacity{resource="workers"} 1`,
			`airlock_egress_verdicts_total{verdict="refused"}`, `airlock_snapshot_bytes_total{part="added"}`,
		} {
			equal(t, "Prometheus has "+line, strings.Contains(all, line), true)
		}
		wantMonitoredSeries(t, all)
		for _, name := range []string{"airlock.phase.duration", "airlock.creates", "airlock.egress.verdicts"} {
			eventually(t, "OTLP has "+name, func() bool { _, ok := c.metrics.Load(name); return ok })
		}

		b.suspend()
		check(t, errors.Join(b.DropCaches(), os.Rename(b.Home+"/objects", b.Home+"/away")))
		b.http("POST", b.path("/resume"), "", "Traceparent", "00-"+trace+"-b7ad6b7169203331-01")
		check(t, os.Rename(b.Home+"/away", b.Home+"/objects"))
		contains(t, "the worker's log", string(must(os.ReadFile(b.Home+"/logs/worker.log"))(t)), fmt.Sprintf(`"sandbox":%q,"trace_id":%q`, b.Id, trace))
	})

	t.Run("a pool follows demand", func(t *testing.T) {
		if inLab {
			t.Skip("the lab warms VMs more slowly than the test claims them")
		}
		s := s.in(t)
		s.ok("pool", "set", "base", "1", "--max", "3")
		ready := func(n int32) func() bool { return func() bool { return s.worker("local").WarmVms == n } }
		eventually(t, "it has grown", func() bool {
			s.ok("rm", s.ok("create"))
			time.Sleep(time.Second) // The rate of demand.
			return s.worker("local").WarmVms > 1
		})
		eventually(t, "it has shrunk", ready(1))
		contains(t, "a maximum below the size", s.cli("pool", "set", "base", "2", "--max", "1").stderr, "max_size")
	})

	t.Run("TLS", func(t *testing.T) {
		s := s.in(t)
		url := strings.Replace(s.Access.URL, "http:", "https:", 1)
		list := func(caFile string) result {
			cmd := s.Command(s.ctx, "ls")
			cmd.Env = append(cmd.Env, "AIRLOCK_URL="+url, "AIRLOCK_API_KEY="+s.Access.APIKey, "AIRLOCK_CA_FILE="+caFile)
			return finish(t, cmd)
		}
		contains(t, "gRPC", list(dir+"/ca.pem").stdout, b.Id)
		contains(t, "without the root", list("").stderr, "certificate")
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(certify().RootPEM())
		browser := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true, DisableKeepAlives: true}}
		eventually(t, "HTTP is served, under a renewed certificate", func() bool {
			resp, err := browser.Get(url + "/healthz")
			return err == nil && resp.Body.Close() == nil && resp.StatusCode == 200
		})
		elsewhere := &http.Client{Transport: &http.Transport{DialContext: (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(mocknet.Other)}}).DialContext}}
		resp := must(elsewhere.Get(s.Access.URL + "/healthz"))(t)
		defer resp.Body.Close()
		contains(t, "no TLS, from another machine", string(must(io.ReadAll(resp.Body))(t)), "needs TLS")
	})
}
