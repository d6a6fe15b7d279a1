package main

import (
	"context"
	"fmt"
	"net/http"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// The services offer their metrics on these ports, in the benchmark's own namespace.
const firstMetricsPort = 7710

var services = []string{"scheduler", "broker", "egress", "worker", "gateway", "builder"}

func scrape(ctx context.Context, service int) (map[string]*dto.MetricFamily, error) {
	req, _ := http.NewRequestWithContext(ctx, http.MethodGet, fmt.Sprint("http://127.0.0.1:", firstMetricsPort+service, "/metrics"), nil) // It is well formed.
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	return parser.TextToMetricFamilies(resp.Body)
}

// total is the time that a phase has taken so far, and how often.
type total struct{ seconds, count float64 }

func (b *bench) readPhases(ctx context.Context) (map[string]total, error) {
	totals := map[string]total{}
	for i := range services {
		families, err := scrape(ctx, i)
		if err != nil {
			return nil, err
		}
		for _, m := range families["airlock_phase_duration_seconds"].GetMetric() {
			for _, label := range m.Label {
				if t := totals[label.GetValue()]; label.GetName() == "phase" {
					totals[label.GetValue()] = total{t.seconds + m.Histogram.GetSampleSum(), t.count + float64(m.Histogram.GetSampleCount())}
				}
			}
		}
	}
	return totals, nil
}

// gauges sums some of Go's own metrics over all services.
func gauges(ctx context.Context, names ...string) (map[string]float64, error) {
	sums := map[string]float64{}
	for i := range services {
		families, err := scrape(ctx, i)
		if err != nil {
			return nil, err
		}
		for _, name := range names {
			for _, m := range families[name].GetMetric() {
				sums[name] += m.Gauge.GetValue()
			}
		}
	}
	return sums, nil
}
