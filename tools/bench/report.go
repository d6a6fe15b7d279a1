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
	"text/tabwriter"
	"time"
)

type report struct {
	Hardware string   `json:"hardware"`
	VMM      string   `json:"vmm"`
	Series   []series `json:"series"`
	Targets  []target `json:"targets"`
	// Missing names the peers that could not be measured, and why.
	Missing []string `json:"missing"`
}

// series is untrimmed samples of one measurement.
type series struct {
	Name string  `json:"name"`
	Unit string  `json:"unit"`
	N    int     `json:"n"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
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
	r.Series = append(r.Series, series{name, unit, len(samples), rank(.5), rank(.9), rank(.99)})
	return rank(.5)
}

func (r *report) atMost(name string, value, bound float64) {
	if !math.IsNaN(value) {
		r.Targets = append(r.Targets, target{name, value, fmt.Sprint("at most ", bound), value <= bound})
	}
}

func (r *report) atLeast(name string, value, bound float64) {
	r.Targets = append(r.Targets, target{name, value, fmt.Sprint("at least ", bound), value >= bound})
}

func (r *report) print(w io.Writer, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(w).Encode(r)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "hardware: %s\nvmm: %s\n\nMEASUREMENT\tUNIT\tN\tP50\tP90\tP99\n", r.Hardware, r.VMM)
	for _, s := range r.Series {
		fmt.Fprintf(table, "%s\t%s\t%d\t%.1f\t%.1f\t%.1f\n", s.Name, s.Unit, s.N, s.P50, s.P90, s.P99)
	}
	fmt.Fprint(table, "\nTARGET\tVALUE\tBOUND\tRESULT\n")
	for _, t := range r.Targets {
		fmt.Fprintf(table, "%s\t%.3f\t%s\t%s\n", t.Name, t.Value, t.Bound, map[bool]string{true: "met", false: "MISSED"}[t.Met])
	}
	for _, peer := range r.Missing {
		fmt.Fprintf(table, "\nnot measured: %s\n", peer)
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

func millisSince(start time.Time) float64 { return time.Since(start).Seconds() * 1000 }
