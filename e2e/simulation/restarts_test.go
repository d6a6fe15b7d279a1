package simulation

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/shape"
)

func (f *fleet) restart(s *sandboxModel, _ int) error {
	f.with(func() { s.restarted = true })
	_, err := retrying(f, s.tenant, f.client.RestartSandbox, &airlockv1.RestartSandboxRequest{Id: s.id})
	return err
}

// reboot is the guest's own doing.
func (f *fleet) reboot(s *sandboxModel, _ int) error {
	return locked(f, func() error {
		v := s.active
		if v == nil || v.paused || v.life.Err() != nil {
			return errSkipped
		}
		s.restarted = true
		v.rebooted = true
		v.endangered = v.endangered || v.host.process == nil
		v.end()
		return nil
	})
}

// resize grows the disk, or restarts with one or two CPUs.
func (f *fleet) resize(s *sandboxModel, option int) error {
	req := &airlockv1.ResizeSandboxRequest{Id: s.id, DiskMib: new(shape.Default.DiskMiB + 1024)}
	if option%3 > 0 {
		req = &airlockv1.ResizeSandboxRequest{Id: s.id, Cpus: new(int32(option % 3)), Restart: true}
		f.with(func() { s.restarted = true })
	}
	_, err := retrying(f, s.tenant, f.client.ResizeSandbox, req)
	return err
}

func (f *fleet) crash(s *sandboxModel) {
	f.with(func() { s.active.crash() })
	f.awaitSandbox(s, "failed")
}

func (f *fleet) awaitSandbox(s *sandboxModel, state string) {
	f.t.Helper()
	f.await(s.id+" is "+state, func() string { return strings.TrimPrefix(f.row(s.id).State, state) })
}

// wantWrites sees that a sandbox runs with all that it had. The model fails a VM that starts with less.
func (f *fleet) wantWrites(s *sandboxModel) {
	f.t.Helper()
	before := locked(f, func() string { return s.active.writes })
	check(f.t, f.write(as(s.tenant), 0, s))
	equal(f.t, "its writes are kept", strings.HasPrefix(locked(f, func() string { return s.active.writes }), before), true)
}

func (f *fleet) sandbox(s *sandboxModel) *airlockv1.Sandbox {
	f.t.Helper()
	sb, err := f.client.GetSandbox(as(s.tenant), &airlockv1.GetSandboxRequest{Id: s.id})
	check(f.t, err)
	return sb
}

func TestARebootNeedsNeitherTheStoreNorRoom(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(0)
		for range 3*hostSandboxes - 1 {
			f.mustCreate(0)
		}
		h := f.hostOf(s)
		defer locked(f, func() func() { return f.raise(&h.storeOutages) })()
		check(f.t, f.reboot(s, 0))
		synctest.Wait()
		f.wantWrites(s)
		states := column[string](f, "SELECT state::text FROM events WHERE sandbox_id = $1 ORDER BY number", s.id)
		equal(f.t, "its states", fmt.Sprint(states), "[running running]")
	})
}

// The restarted VM has not acted when its host goes down, so the model has seen only the one before.
func TestAHostRebootsJustAfterARestart(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(withCheckpoints)
		h := f.hostOf(s)
		time.Sleep(7 * time.Second)
		check(f.t, f.write(as(s.tenant), 0, s))
		before := locked(f, func() *vm {
			h.egress.leaseUntil = 0
			return s.active
		})
		check(f.t, f.restart(s, 0))
		f.with(func() {
			equal(f.t, "the restarted VM has acted", s.active != before, false)
			h.powerOff()
			h.booted = time.Now()
		})
		h.powerOn()
		f.await("it has recovered", func() string {
			if locked(f, func() bool { return s.active == before }) {
				return "no new VM has acted"
			}
			return ""
		})
		equal(f.t, "it is back at its checkpoint", locked(f, func() bool { return s.active.writes != before.writes }), true)
	})
}

func TestAFailedSandboxsDiskLeavesItsWorker(t *testing.T) {
	for name, free := range map[string]func(*fleet, *host){
		"after a while": func(*fleet, *host) { time.Sleep(storeFailedAfter + 5*time.Second) },
		"in a drain": func(f *fleet, h *host) {
			resp, err := f.client.DrainWorker(as("default"), &airlockv1.DrainWorkerRequest{Name: h.name})
			check(f.t, err)
			equal(f.t, "unmoved", len(resp.Unmoved), 0)
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 1, func(f *fleet) {
				f.withoutPools()
				s := f.mustCreate(0)
				h := f.hostOf(s)
				f.crash(s)
				equal(f.t, "disks on its worker at first", locked(f, func() int { return len(h.vms) }), 1)
				free(f, h)
				equal(f.t, "disks on its worker", locked(f, func() int { return len(h.vms) }), 0)
				f.with(h.powerOff)
				time.Sleep(2 * grace) // The collector has been through.
				equal(f.t, "its state", f.row(s.id).State, "failed")
				check(f.t, f.restart(s, 0))
				equal(f.t, "it has moved", f.hostOf(s) != h, true)
				f.wantWrites(s)
			})
		})
	}
}

func TestARestartMovesFromAWorkerThatHasFilledUp(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(0)
		h := f.hostOf(s)
		f.crash(s)
		var others []*sandboxModel
		for range 3 * hostSandboxes {
			others = append(others, f.mustCreate(0))
		}
		check(f.t, f.delete(others[slices.IndexFunc(others, func(o *sandboxModel) bool { return f.hostOf(o) != h })], 0))
		check(f.t, f.restart(s, 0))
		equal(f.t, "it has moved", f.hostOf(s) != h, true)
		f.wantWrites(s)
	})
}

func TestAutoRestartBacksOffAndGivesUp(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(withAutoRestart)
		var waits []time.Duration
		for range 8 {
			crashed := time.Now()
			before := f.row(s.id).Generation
			f.with(func() { s.active.crash() })
			f.await("it runs again", func() string {
				if r := f.row(s.id); r.State != "running" || r.Generation == before {
					return r.State
				}
				return ""
			})
			waits = append(waits, time.Since(crashed))
			f.wantWrites(s)
		}
		if waits[0] > 3*time.Second || waits[7] < 32*time.Second || waits[6] < 16*time.Second {
			f.t.Errorf("the waits were %v", waits)
		}
		f.crash(s)
		time.Sleep(2 * time.Minute)
		equal(f.t, "it says why it stays failed", strings.Contains(f.sandbox(s).Failure.GetReason(), "the limit"), true)
		check(f.t, f.restart(s, 0))
		f.wantWrites(s)
	})
}

func TestResizeMovesASandboxThatNoLongerFits(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		var all []*sandboxModel
		for range 3 * hostSandboxes {
			all = append(all, f.mustCreate(0))
		}
		s, h := all[0], f.hostOf(all[0])
		before := f.row(s.id).Generation
		time.Sleep(bus.BeatInterval) // By now both schedulers know that all are full.
		equal(f.t, "in a full fleet it is refused", apierr.NoCapacity.Has(f.resize(s, 2)), true)
		equal(f.t, "its VM is the same", f.row(s.id).Generation, before)

		for _, other := range all {
			if f.hostOf(other) != h {
				check(f.t, f.delete(other, 0))
			}
		}
		check(f.t, f.resize(s, 2))
		equal(f.t, "it has moved", f.hostOf(s) != h, true)
		equal(f.t, "its CPUs", f.sandbox(s).Cpus, 2)
		f.wantWrites(s)
	})
}

func TestAFailedResizeChangesNothing(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s, err := f.create("limited", 0)
		check(f.t, err)
		check(f.t, f.write(as(s.tenant), 0, s))
		before := f.row(s.id)
		_, err = f.client.ResizeSandbox(as(s.tenant),
			&airlockv1.ResizeSandboxRequest{Id: s.id, Cpus: new(int32(quotaCPUs + 1)), Restart: true})
		equal(f.t, "over its quota it is refused", apierr.OverQuota.Has(err), true)
		equal(f.t, "its VM is the same", f.row(s.id).Generation, before.Generation)

		f.with(func() {
			for _, h := range f.hosts {
				h.onStart = func(sh shape.Shape) error {
					if sh.CPUs > 1 {
						return errors.New("this guest never boots")
					}
					return nil
				}
			}
		})
		equal(f.t, "a size that does not boot", apierr.StartFailed.Has(f.resize(s, 2)), true)
		sb := f.sandbox(s)
		equal(f.t, "the sandbox", fmt.Sprint(sb.State, " ", sb.Cpus), "RUNNING 1")
		f.wantWrites(s)

		_, err = f.client.PauseSandbox(as(s.tenant), &airlockv1.PauseSandboxRequest{Id: s.id})
		check(f.t, err)
		equal(f.t, "a paused one does not boot either", apierr.StartFailed.Has(f.resize(s, 2)), true)
		equal(f.t, "its state", f.row(s.id).State, "paused")
	})
}

func TestASandboxInUseIsResizedAtTheFirstTry(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(0)
		resized := make(chan error, 1)
		go func() { resized <- f.resize(s, 2) }()
		f.await("it is being suspended", func() string {
			if r := f.row(s.id); r.State == "running" && len(resized) == 0 {
				return r.State
			}
			return ""
		})
		f.wantWrites(s)
		check(f.t, <-resized)
		equal(f.t, "its CPUs", f.sandbox(s).Cpus, 2)
		suspends := column[string](f, "SELECT state::text FROM events WHERE sandbox_id = $1 AND state = 'suspended'", s.id)
		equal(f.t, "its suspends", len(suspends), 1)
	})
}

func TestADiskThatTheRecordDoesNotKnowIsKeptForTheOperator(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		f.withoutPools()
		s := f.mustCreate(0)
		h := f.hostOf(s)
		f.crash(s)
		// As in a backup from before the sandbox's last VM.
		column[string](f, "UPDATE sandboxes SET generation = 0, disk_generation = 0 RETURNING id")
		f.await("it is listed", func() string { return strings.TrimPrefix(fmt.Sprint(f.describe(h).UnknownSandboxes), "["+s.id+"]") })
		time.Sleep(bus.BeatInterval) // By now both schedulers have heard.
		_, err := f.client.AdoptSandbox(as("default"), &airlockv1.AdoptSandboxRequest{Name: h.name, SandboxId: s.id})
		check(f.t, err)
		check(f.t, f.restart(s, 0))
		f.wantWrites(s)
	})
}
