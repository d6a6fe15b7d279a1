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
	usualRuns    = 10
	faultsPerRun = 100
	// stepsPerRound are taken between two times at which everything is mended and must come to rest.
	stepsPerRound = 25
	callsPerStep  = 4
	// tick is how often, within a step, faults that are over are mended.
	tick = 500 * time.Millisecond
)

// seeds gives 1,000 faults, ten times that under `make test-full`, or the one seed that is asked for.
func seeds(t *testing.T) (all []uint64) {
	if text := os.Getenv("AIRLOCK_TEST_SEED"); text != "" {
		seed, err := strconv.ParseUint(text, 10, 64)
		check(t, err)
		return []uint64{seed}
	}
	runs := uint64(usualRuns)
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
	runs := 0
	for _, seed := range seeds(t) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			runs++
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
	if t.Failed() || runs < usualRuns {
		return
	}
	// A fleet that refused every call, or never gave a worker up, would keep every promise.
	for _, a := range actions {
		if total["answered: "+a.name] < runs/2 {
			t.Errorf("only %d calls to %s were answered", total["answered: "+a.name], a.name)
		}
	}
	if total[outlivedVMs] == 0 {
		t.Errorf("there were no %s", outlivedVMs)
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
		d := newDraw(plan)
		chosen := chooseFault(d)
		stepLength := time.Duration(1+plan.IntN(6)) * tick
		if d.lasting {
			d.length += lostAfter + 4*time.Second
		}
		// A worker is only given up by a scheduler that has listened throughout, so other faults stand aside.
		if d.lasting && chosen.silences {
			repairDue(time.Now().Add(time.Hour))
			stepLength = d.length
		}
		for range callsPerStep {
			f.act(newDraw(plan))
		}
		time.Sleep(d.offset)
		if r, harmed := f.inject(chosen, d); harmed {
			repairs = append(repairs, r)
			injected++
		}
		for passed := tick; passed <= stepLength; passed += tick {
			time.Sleep(tick)
			repairDue(time.Now())
			if passed%(4*tick) == 0 {
				f.act(newDraw(plan))
			}
		}
		f.checkStep()
		if step%stepsPerRound == 0 || injected == faultsPerRun {
			repairDue(time.Now().Add(time.Hour))
			f.settle()
		}
	}
}
