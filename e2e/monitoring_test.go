package e2e

import (
	"os"
	"regexp"
	"testing"
)

var (
	// A metric's name, and what it selects by.
	seriesInQuery = regexp.MustCompile(`(airlock_\w+)(?:\{([^}]*)\})?`)
	labelMatcher  = regexp.MustCompile(`(\w+)(?:=~?|!=)`)
	groupingLabel = regexp.MustCompile(`by \((\w+)\) \((?:\w+\()?(airlock_\w+)`)
)

// wantMonitoredSeries checks that the shipped dashboard and alerts use only metrics and labels that were scraped.
func wantMonitoredSeries(t *testing.T, scraped string) {
	for _, file := range []string{"alerts.yaml", "dashboard.json"} {
		text := string(must(os.ReadFile("../deployments/monitoring/" + file))(t))
		want := func(metric, label string) {
			if !regexp.MustCompile(`(?m)^` + metric + `\{.*\b` + label).MatchString(scraped) {
				t.Errorf("%s uses %s{%s}, which is not exported", file, metric, label)
			}
		}
		used := seriesInQuery.FindAllStringSubmatch(text, -1)
		equal(t, file+" has queries", len(used) > 0, true)
		for _, series := range used {
			want(series[1], "")
			for _, matcher := range labelMatcher.FindAllStringSubmatch(series[2], -1) {
				want(series[1], matcher[1]+"=")
			}
		}
		for _, grouping := range groupingLabel.FindAllStringSubmatch(text, -1) {
			want(grouping[2], grouping[1]+"=")
		}
	}
}
