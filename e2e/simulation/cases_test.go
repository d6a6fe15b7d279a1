package simulation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/shape"
)

// These tests set one fault up by hand, on a bus that behaves.

func (f *fleet) mustCreate(options int) *sandboxModel {
	f.t.Helper()
	s, err := f.create("default", options)
	check(f.t, err)
	check(f.t, f.write(as(s.tenant), 0, s))
	return s
}

func (f *fleet) hostOf(s *sandboxModel) *host { return f.host(f.row(s.id).Worker) }

func (f *fleet) describe(h *host) *airlockv1.Worker {
	f.t.Helper()
	resp, err := f.client.ListWorkers(as("default"), &airlockv1.ListWorkersRequest{})
	check(f.t, err)
	return resp.Workers[slices.Index(f.hosts, h)]
}

// awaitState waits until both schedulers have heard that a worker is in a state.
func (f *fleet) awaitState(h *host, state airlockv1.Worker_State) {
	f.t.Helper()
	f.await(fmt.Sprint(h.name, " is ", state), func() string {
		if w := f.describe(h); w.State != state {
			return w.String()
		}
		return ""
	})
	time.Sleep(bus.BeatInterval)
}

func (f *fleet) withoutPools() {
	f.setPool(0)
	time.Sleep(2 * bus.BeatInterval)
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestAnUnfitWorkerGetsNoWork(t *testing.T) {
	for problem, begin := range map[string]func(*host) func(){
		"its disk is nearly full":            func(h *host) func() { return h.fleet.raise(&h.fullDisks) },
		"its egress gateway does not answer": func(h *host) func() { return h.fleet.raise(&h.egress.hangs) },
		"its VMs do not start: the VMM did not start": func(h *host) func() {
			for v := range h.vms {
				v.crash() // The pool's refills are then the starts that fail.
			}
			return h.fleet.raise(&h.brokenVMMs)
		},
	} {
		t.Run(problem, func(t *testing.T) {
			simulate(t, 1, func(f *fleet) {
				unfit := f.hosts[0]
				mend := locked(f, func() func() { return begin(unfit) })
				f.awaitState(unfit, airlockv1.Worker_UNFIT)
				equal(f.t, "its problem", f.describe(unfit).Problem, problem)
				for range 2 * hostSandboxes {
					f.mustCreate(0)
				}
				_, err := f.create("default", 0)
				equal(f.t, "a create beside two full workers is refused", apierr.NoCapacity.Has(err), true)
				equal(f.t, "starts ordered there", column[int](f, "SELECT count(*) FROM sandboxes WHERE worker = 'a'")[0], 0)

				mend()
				f.awaitState(unfit, airlockv1.Worker_READY)
				equal(f.t, "the next sandbox's worker", f.hostOf(f.mustCreate(0)), unfit)
			})
		})
	}
}

func TestAFleetThatIsAllUnfitSaysSo(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		mend := locked(f, func() func() {
			return f.raise(&f.hosts[0].egress.hangs, &f.hosts[1].egress.hangs, &f.hosts[2].fullDisks)
		})
		defer mend()
		for _, h := range f.hosts {
			f.awaitState(h, airlockv1.Worker_UNFIT)
		}
		_, err := f.create("default", 0)
		if !apierr.NoCapacity.Has(err) || !strings.Contains(err.Error(), "airlock worker ls") {
			f.t.Errorf("got %v, want NO_CAPACITY and where to look", err)
		}
	})
}

func TestAnUnfitWorkerHidesNoPermanentError(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		defer locked(f, func() func() { return f.raise(&f.hosts[0].egress.hangs) })()
		f.awaitState(f.hosts[0], airlockv1.Worker_UNFIT)
		_, err := f.client.CreateSandbox(as("default"), &airlockv1.CreateSandboxRequest{Cpus: new(int32(hostSandboxes + 1))})
		equal(f.t, "a sandbox too large for any worker is invalid", apierr.Invalid.Has(err), true)
	})
}

func TestARollbackWithNowhereToGoLeavesItsSandboxRunning(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(0)
		check(f.t, f.snapshot(s, 0))
		h := f.hostOf(s)
		defer locked(f, func() func() { return f.raise(&h.egress.hangs) })()
		f.awaitState(h, airlockv1.Worker_UNFIT)
		for range 2 * hostSandboxes {
			f.mustCreate(0)
		}
		time.Sleep(bus.BeatInterval) // By now both schedulers know that the others are full.
		err := f.rollBack(s, 0)
		equal(f.t, "it is refused for room", apierr.NoCapacity.Has(err) && apierr.Refused(err), true)
		equal(f.t, "its state", f.row(s.id).State, "running")
	})
}

func TestATenantsFailingStartsLeaveWorkersFit(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		f.with(func() {
			for _, h := range f.hosts {
				h.onStart = func(sh shape.Shape) error {
					if sh != shape.Default {
						return errors.New("this guest never boots")
					}
					return nil
				}
			}
		})
		for range 10 {
			_, err := f.client.CreateSandbox(as("limited"), &airlockv1.CreateSandboxRequest{MemoryMib: new(int32(128))})
			equal(f.t, "its create fails", apierr.StartFailed.Has(err), true)
			equal(f.t, "a worker that is not ready", f.unreadyWorker(), "")
			time.Sleep(bus.BeatInterval)
		}
		equal(f.t, "tries", column[int](f, "SELECT count(*) FROM sandboxes")[0], 10*len(f.hosts))
	})
}

func TestAStartThatFailsIsTriedElsewhere(t *testing.T) {
	for name, begin := range map[string]func(*host) func(){
		"its VMM fails": func(h *host) func() { return h.fleet.raise(&h.brokenVMMs) },
		"it has just died": func(h *host) func() {
			h.killWorker()
			return h.powerOn
		},
		"it panics": func(h *host) func() {
			h.fleet.expectPanics = true
			h.onStart = func(shape.Shape) error { panic("a bug") }
			return func() { h.fleet.with(func() { h.onStart = nil }) }
		},
	} {
		// With no load and no pools, a create goes to the first worker, and a resume to where it was suspended.
		t.Run("a create, where "+name, func(t *testing.T) {
			simulate(t, 1, func(f *fleet) {
				f.withoutPools()
				defer locked(f, func() func() { return begin(f.hosts[0]) })()
				sb, err := f.client.CreateSandbox(as("default"), &airlockv1.CreateSandboxRequest{})
				check(f.t, err)
				equal(f.t, "the sandbox", fmt.Sprint(sb.State, " on ", sb.Worker), "RUNNING on b")
				equal(f.t, "the rows", fmt.Sprint(column[string](f, "SELECT worker || ' ' || state FROM sandboxes ORDER BY seq")),
					"[a deleted b running]")
			})
		})
		t.Run("a resume, where "+name, func(t *testing.T) {
			simulate(t, 1, func(f *fleet) {
				f.withoutPools()
				s := f.mustCreate(0)
				check(f.t, f.suspend(s, 0))
				time.Sleep(2 * bus.BeatInterval)
				defer locked(f, func() func() { return begin(f.hosts[0]) })()
				sb, err := f.client.ResumeSandbox(as("default"), &airlockv1.ResumeSandboxRequest{Id: s.id})
				check(f.t, err)
				equal(f.t, "the sandbox", fmt.Sprint(sb.State, " on ", sb.Worker), "RUNNING on b")
				equal(f.t, "its earlier generations", len(f.row(s.id).Past), 2)
			})
		})
	}
}

func TestRulesThatChangeWhileAPausedVMsWorkerIsAway(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(0)
		check(f.t, f.changeRules(s, 0))
		check(f.t, f.pause(s, 0))
		h := f.hostOf(s)
		f.with(h.killWorker)
		req := &airlockv1.UpdateSandboxRequest{
			Id:         s.id,
			Sandbox:    &airlockv1.Sandbox{Egress: &airlockv1.EgressPolicy{Allow: []string{ruleFor(1000)}}},
			UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"egress"}},
		}
		ctx, cancel := context.WithTimeout(as("default"), time.Second)
		defer cancel()
		_, err := f.client.UpdateSandbox(ctx, req)
		equal(f.t, "the change is answered", err == nil, false)
		f.acknowledgeRule(s, 1000) // From here on the model fails if it runs under the old ones.

		// The worker's first report cannot put the rules in force either.
		mend := locked(f, func() func() { return f.raise(&h.egress.hangs) })
		h.startWorker()
		equal(f.t, "a resume without the gateway is refused", apierr.Unavailable.Has(f.resume(s, 0)), true)
		equal(f.t, "its state then", f.row(s.id).State, "paused")
		mend()
		check(f.t, f.resume(s, 0))
	})
}

func TestDeletingAResumingSandboxIsNoError(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		f.withoutPools()
		s := f.mustCreate(0)
		check(f.t, f.suspend(s, 0))
		starting := make(chan struct{})
		f.with(func() {
			for _, h := range f.hosts {
				h.onStart = func(shape.Shape) error {
					close(starting)
					time.Sleep(time.Second)
					return nil
				}
			}
		})
		f.calls.Go(func() { equal(f.t, "the resume is answered", f.resume(s, 0) == nil, false) })
		<-starting
		check(f.t, f.delete(s, 0))
		f.settle()
		equal(f.t, "complaints", fmt.Sprint(f.logged("level=ERROR"), f.logged("level=WARN")), "[] []")
	})
}

// A worker forgets which placements are over when it restarts, and a late order must not start one of them again.
func TestALateOrderToStartIsVoid(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		f.withoutPools()
		h := f.hosts[0]
		var late *fleetv1.Order
		f.with(func() {
			obey := h.process.onOrder
			h.process.onOrder = func(order *fleetv1.Order) *fleetv1.SandboxStatus {
				f.with(func() { late = cmp.Or(late, order) })
				return obey(order)
			}
		})
		s := f.mustCreate(0)
		check(f.t, f.suspend(s, 0))
		h.stopWorker()
		h.startWorker()
		time.Sleep(bus.BeatInterval / 4) // Between two reports, the next of which would have the VM destroyed.
		locked(f, h.listener).onOrder(late)
		check(f.t, f.write(as(s.tenant), 0, s)) // The gateway still has the first VM's route.
	})
}

// The next report would undo a late order, so the seeded runs seldom see one obeyed.
func TestALateOrderToPauseOrRunIsVoid(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		f.withoutPools()
		s := f.mustCreate(0)
		h := f.hostOf(s)
		var orders []*fleetv1.Order
		obey := locked(f, h.listener).onOrder
		f.with(func() {
			h.process.onOrder = func(order *fleetv1.Order) *fleetv1.SandboxStatus {
				f.with(func() { orders = append(orders, order) })
				return obey(order)
			}
		})
		latest := func() *fleetv1.Order { return orders[len(orders)-1] }

		check(f.t, f.pause(s, 0))
		pause := locked(f, latest)
		check(f.t, f.resume(s, 0))
		run := locked(f, latest)
		equal(f.t, "after a late pause", obey(pause).Phase, fleetv1.SandboxStatus_RUNNING)

		check(f.t, f.pause(s, 0))
		equal(f.t, "after a late resume", obey(run).Phase, fleetv1.SandboxStatus_PAUSED)
	})
}

// Whoever still waits for its create would be told that it runs.
func TestALostSandboxWithoutAVMIsNeverFoundRunning(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		f.withoutPools()
		h := f.hosts[0]
		f.with(func() {
			h.process.onOrder = func(*fleetv1.Order) *fleetv1.SandboxStatus { return nil }
		})
		f.calls.Go(func() { _, _ = f.client.CreateSandbox(as("default"), &airlockv1.CreateSandboxRequest{}) })
		time.Sleep(time.Second)
		f.with(func() {
			h.killWorker()
			for _, c := range f.schedulers {
				c.kill()
			}
		})
		f.schedulers[0].start()
		arrivals := func() string { return fmt.Sprint(column[string](f, "SELECT state::text FROM events ORDER BY number")) }
		f.await("it is lost", func() string { return strings.TrimPrefix(arrivals(), "[lost]") })
		f.settle()
		equal(f.t, "its states", arrivals(), "[lost failed]")
	})
}
