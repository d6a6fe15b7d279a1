package main

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"
)

type report struct {
	Hardware string   `json:"hardware"`
	VMM      string   `json:"vmm"`
	Series   []series `json:"series"`
	Phases   []phase  `json:"phases"`
	Targets  []target `json:"targets"`
	// Missing names the peers, parts and targets that could not be measured.
	Missing []string `json:"missing"`
}

// series is untrimmed samples of one measurement.
type series struct {
	Name   string  `json:"name"`
	Unit   string  `json:"unit"`
	N      int     `json:"n"`
	Failed int     `json:"failed"`
	P50    float64 `json:"p50"`
	P90    float64 `json:"p90"`
	P99    float64 `json:"p99"`
}

// phase is a span of the services' own, within the creates of one kind.
type phase struct {
	Of   string  `json:"of"`
	Name string  `json:"name"`
	Mean float64 `json:"mean_ms"`
	total
}

// createPhases are indented as they nest.
var createPhases = []string{
	"gateway.CreateSandbox", " CreateSandbox", "  place", "  nats.start", "   worker.start", "    vmm.restore", "    agent.await",
	"    vmm.claim", "    agent.configure", "    egress.attach", "gateway.Exec",
}

func (r *report) addPhases(of string, before, after map[string]total) {
	for _, name := range createPhases {
		bare := strings.TrimSpace(name)
		i := slices.IndexFunc(r.Phases, func(p phase) bool { return p.Of == of && p.Name == bare })
		// Beside a pool these are its refills.
		if after[bare].count == before[bare].count || of == "pool hit" && (bare == "vmm.restore" || bare == "agent.await") {
			continue
		}
		if i < 0 {
			i, r.Phases = len(r.Phases), append(r.Phases, phase{Of: of, Name: bare})
		}
		p := &r.Phases[i]
		p.seconds, p.count = p.seconds+after[bare].seconds-before[bare].seconds, p.count+after[bare].count-before[bare].count
		p.Mean = 1000 * p.seconds / p.count
	}
}

type target struct {
	Name  string  `json:"name"`
	Value float64 `json:"value"`
	Bound string  `json:"bound"`
	Met   bool    `json:"met"`
}

// add records a series, and returns its median. An empty one is left out.
func (r *report) add(name, unit string, samples []float64) float64 {
	if len(samples) == 0 {
		return math.NaN()
	}
	slices.Sort(samples)
	rank := func(p float64) float64 { return samples[int(math.Ceil(p*float64(len(samples))))-1] }
	r.Series = append(r.Series, series{name, unit, len(samples), 0, rank(.5), rank(.9), rank(.99)})
	return rank(.5)
}

// addAll records series with their failures. One that has no sample has no figures, and meets no target.
func (r *report) addAll(s *samples, names ...string) map[string]series {
	added := map[string]series{}
	for _, name := range names {
		added[name] = series{P50: math.NaN(), P99: math.NaN()}
		if len(s.millis[name]) > 0 {
			r.add(name, "ms", s.millis[name])
			r.Series[len(r.Series)-1].Failed = s.failed[name]
			added[name] = r.Series[len(r.Series)-1]
		} else if s.failed[name] > 0 {
			r.Series = append(r.Series, series{Name: name, Unit: "ms", Failed: s.failed[name]})
		}
	}
	return added
}

func (r *report) save(path string) error {
	data, err := json.MarshalIndent(r, "", "  ")
	if path == "" || err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o644)
}

func (r *report) aim(name string, value float64, bound string, met bool) {
	if math.IsNaN(value) || math.IsInf(value, 0) {
		r.Missing = append(r.Missing, name)
	} else {
		r.Targets = append(r.Targets, target{name, value, bound, met})
	}
}

func (r *report) atMost(name string, value, bound float64) {
	r.aim(name, value, fmt.Sprint("at most ", bound), value <= bound)
}

func (r *report) atLeast(name string, value, bound float64) {
	r.aim(name, value, fmt.Sprint("at least ", bound), value >= bound)
}

func (r *report) print(w io.Writer, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(w).Encode(r)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "hardware: %s\nvmm: %s\n\nMEASUREMENT\tUNIT\tN\tFAILED\tP50\tP90\tP99\n", r.Hardware, r.VMM)
	for _, s := range r.Series {
		fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%.1f\t%.1f\t%.1f\n", s.Name, s.Unit, s.N, s.Failed, s.P50, s.P90, s.P99)
	}
	if len(r.Phases) > 0 {
		fmt.Fprint(table, "\nCREATE\tPHASE\tMEAN MS\n")
	}
	for _, p := range r.Phases {
		fmt.Fprintf(table, "%s\t%s\t%.2f\n", p.Of, createPhases[slices.IndexFunc(createPhases, func(name string) bool { return strings.TrimSpace(name) == p.Name })], p.Mean)
	}
	fmt.Fprint(table, "\nTARGET\tVALUE\tBOUND\tRESULT\n")
	for _, t := range r.Targets {
		fmt.Fprintf(table, "%s\t%.3f\t%s\t%s\n", t.Name, t.Value, t.Bound, map[bool]string{true: "met", false: "MISSED"}[t.Met])
	}
	for _, what := range r.Missing {
		fmt.Fprintf(table, "\nnot measured: %s\n", what)
	}
	return table.Flush()
}

func hardware() string {
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	model := "unknown CPU"
	if m := regexp.MustCompile(`model name\s*: (.*)`).FindSubmatch(cpuinfo); m != nil {
		model = string(m[1])
	}
	return fmt.Sprintf("%d cores, %s", runtime.NumCPU(), model)
}
