package main

import (
	"fmt"
	"os"
	"sync"
	"time"
)

// samples gathers times and failures by name, from any goroutine.
type samples struct {
	mu     sync.Mutex
	millis map[string][]float64
	failed map[string]int
}

func (s *samples) note(name string, start time.Time, err error) {
	took := millisSince(start)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.millis == nil {
		s.millis, s.failed = map[string][]float64{}, map[string]int{}
	}
	if err == nil {
		s.millis[name] = append(s.millis[name], took)
	} else if s.failed[name]++; s.failed[name] == 1 {
		fmt.Fprintf(os.Stderr, "%s failed: %v\n", name, err)
	}
}

func (s *samples) failures() (n float64) {
	for _, count := range s.failed {
		n += float64(count)
	}
	return n
}

func millisSince(start time.Time) float64 { return time.Since(start).Seconds() * 1000 }

// scaled is a count that follows -n, and is the full one by default.
func (b *bench) scaled(full int) int { return max(10, full*b.samples/defaultSamples) }

// inTurn measures two ways. Each goes first in turn, since the guest's write-back lags a transfer behind.
func inTurn(rounds int, measure func(way int) (float64, error)) (figures [2][]float64, err error) {
	for round := range rounds {
		for _, way := range []int{round % 2, 1 - round%2} {
			figure, err := measure(way)
			if err != nil {
				return figures, err
			}
			figures[way] = append(figures[way], figure)
		}
	}
	return figures, nil
}
