package simulation

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"
)

const (
	faultsPerRun = 100
	// stepsPerRound are taken between two times at which everything is mended and must come to rest.
	stepsPerRound = 25
	callsPerStep  = 4
)

// seeds gives 1,000 faults, ten times that under `make test-full`, or the one seed that is asked for.
func seeds(t *testing.T) (all []uint64) {
	if text := os.Getenv("AIRLOCK_TEST_SEED"); text != "" {
		seed, err := strconv.ParseUint(text, 10, 64)
		check(t, err)
		return []uint64{seed}
	}
	runs := uint64(10)
	if os.Getenv("AIRLOCK_TEST_FULL") != "" {
		runs *= 10
	}
	for seed := range runs {
		all = append(all, seed+1)
	}
	return all
}

func TestSeededFaults(t *testing.T) {
	total := map[string]int{}
	all := seeds(t)
	for _, seed := range all {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			simulate(t, seed, func(f *fleet) {
				f.runSteps(rand.New(rand.NewPCG(seed, 1)))
				f.with(func() {
					for what, count := range f.tally {
						total[what] += count
					}
				})
			})
		})
	}
	for _, what := range slices.Sorted(maps.Keys(total)) {
		t.Logf("%6d %s", total[what], what)
	}
	// A fleet that refused every call would keep every promise.
	for _, a := range actions {
		if total["answered: "+a.name] < len(all)/2 && !t.Failed() {
			t.Errorf("only %d calls to %s were answered", total["answered: "+a.name], a.name)
		}
	}
}

// runSteps has users call while a fault begins, lets some time pass, and checks.
func (f *fleet) runSteps(plan *rand.Rand) {
	var repairs []repair
	repairDue := func(by time.Time) {
		repairs = slices.DeleteFunc(repairs, func(r repair) bool {
			if r.due.After(by) {
				return false
			}
			r.do()
			return true
		})
	}
	for step, injected := 1, 0; injected < faultsPerRun; step++ {
		f.with(func() {
			if f.weather == perfectBus {
				f.weather = usualBus
			}
		})
		for range callsPerStep {
			f.act(newDraw(plan))
		}
		d := newDraw(plan)
		time.Sleep(d.offset)
		if r, harmed := f.inject(d); harmed {
			repairs = append(repairs, r)
			injected++
		}
		for range 1 + plan.IntN(6) {
			time.Sleep(500 * time.Millisecond)
			repairDue(time.Now())
		}
		f.checkStep()
		if step%stepsPerRound == 0 || injected == faultsPerRun {
			repairDue(time.Now().Add(time.Hour))
			f.settle()
		}
	}
}
