package simulation

import (
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
)

func (f *fleet) volumeIn(s *sandboxModel) string {
	return locked(f, func() string { return s.active.volume.writes })
}

// cutOff leaves a sandbox's VM running where no scheduler hears of it.
func (f *fleet) cutOff(s *sandboxModel) (mend func()) {
	h := f.hostOf(s)
	mend = locked(f, func() func() {
		h.endanger()
		return f.raise(&h.link.cannotSend, &h.link.cannotReceive)
	})
	f.awaitState(h, airlockv1.Worker_LOST)
	return mend
}

func TestALostWriterNeverCommitsOverItsSuccessor(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		first := f.mustCreate(withVolume)
		check(f.t, f.commit(first, 0))
		committed := f.readVolume()
		f.wantWrites(first)
		mend := f.cutOff(first)
		f.awaitSandbox(first, "lost")
		equal(f.t, "meanwhile another can write", f.mustCreate(withVolume).writer, false)
		equal(f.t, "a plain delete says how to go on", strings.Contains(describeError(f.delete(first, 0)), "--discard"), true)

		check(f.t, f.delete(first, 1))
		next := f.mustCreate(withVolume)
		equal(f.t, "the next starts from the last commit", f.volumeIn(next), committed+next.active.writes)
		check(f.t, f.commit(next, 0))
		mend()
		f.settle()
		equal(f.t, "the volume", f.readVolume(), f.volumeIn(next))
	})
}

func TestARecoveredWriterKeepsALaterCommit(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(withVolume | withCheckpoints)
		time.Sleep(7 * time.Second) // By now it has a checkpoint.
		f.wantWrites(s)
		check(f.t, f.commit(s, 0))
		committed, before := f.readVolume(), f.hostOf(s)
		defer f.cutOff(s)()
		f.await("it runs elsewhere", func() string {
			if r := f.row(s.id); r.State != "running" || r.Worker == before.name {
				return r.State
			}
			return ""
		})
		equal(f.t, "its volume", f.volumeIn(s), committed)
	})
}

func TestADeleteThatCannotCommitLeavesTheSandbox(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(withVolume)
		h := f.hostOf(s)
		mend := locked(f, func() func() { return f.raise(&h.storeOutages) })
		_, err := f.client.DeleteSandbox(as(s.tenant), &airlockv1.DeleteSandboxRequest{Id: s.id})
		equal(f.t, "the delete fails with the store", apierr.StoreFailed.Has(err), true)
		f.wantWrites(s)
		mend()
		check(f.t, f.delete(s, 0))
		equal(f.t, "the volume", f.readVolume(), f.volumeIn(s))
	})
}

func TestADeadlineCommits(t *testing.T) {
	for name, harm := range map[string]func(*fleet, *sandboxModel){
		"a running sandbox": func(*fleet, *sandboxModel) {},
		"a failed one":      (*fleet).crash,
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 1, func(f *fleet) {
				s := f.mustCreate(withVolume)
				harm(f, s)
				f.with(func() { f.model.created = nil })
				column[string](f, "UPDATE sandboxes SET expire_time = $1 RETURNING id", time.Now())
				f.awaitSandbox(s, "deleted")
				equal(f.t, "the volume", f.readVolume(), f.volumeIn(s))
			})
		})
	}
}

func TestASlowGuestKeepsNoOldRules(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		s := f.mustCreate(withVolume)
		f.with(func() { s.active.syncTakes = 50 * time.Second })
		f.calls.Go(func() { _ = f.commit(s, 0) })
		time.Sleep(time.Second)
		f.calls.Go(func() { _ = f.changeRules(s, 0) })
		time.Sleep(5 * time.Second)
		rules := locked(f, func() []string { return s.active.host.egress.letsOut(s.active).Rules.GetAllow() })
		equal(f.t, "it has the new rule during the sync", ruleNumber(rules) > 0, true)
		f.with(func() { s.active.syncTakes = 0 })
	})
}

func TestAHelperThatIsStoppedCommitsNothing(t *testing.T) {
	for name, stop := range map[string]func(*fleet, *sandboxModel){
		"by a drain": func(f *fleet, s *sandboxModel) { check(f.t, f.drain(s, slices.Index(f.hosts, f.hostOf(s)))) },
		"by a crash": func(f *fleet, s *sandboxModel) { f.with(s.active.crash) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, 1, func(f *fleet) {
				open := &fleetv1.OpenVolumeRequest{Tenant: volumeTenant, Volume: volumeName, Write: true}
				opened, err := f.directory.OpenVolume(as(volumeTenant), open)
				check(f.t, err)
				s := locked(f, func() *sandboxModel { return f.model.of(opened.SandboxId) })
				s.tenant = volumeTenant
				check(f.t, f.write(as(s.tenant), 0, s))
				stop(f, s)
				end := &fleetv1.CloseVolumeRequest{Tenant: volumeTenant, SandboxId: s.id, Commit: true}
				_, err = f.directory.CloseVolume(as(volumeTenant), end)
				equal(f.t, "its call fails", err != nil, true)
				equal(f.t, "the volume", f.readVolume(), "")
			})
		})
	}
}

func TestASandboxNeverRecoversWithoutItsVolume(t *testing.T) {
	simulate(t, 1, func(f *fleet) {
		source := f.mustCreate(0)
		check(f.t, f.snapshot(source, 0))
		id, writes := f.someSnapshot(source.tenant, 0)
		sb, err := f.client.CreateSandbox(as(source.tenant), &airlockv1.CreateSandboxRequest{
			FromSnapshot:       id,
			CheckpointInterval: durationpb.New(time.Hour),
			Volumes:            []*airlockv1.VolumeMount{{Volume: volumeName, Path: "/data", ReadOnly: true}},
		})
		check(f.t, err)
		s := f.promise(sb, source.tenant, writes)
		time.Sleep(5 * time.Second) // Its first checkpoint is due at once.
		defer f.cutOff(s)()
		f.await("it runs elsewhere", func() string {
			if r := f.row(s.id); r.State != "running" || r.Worker == sb.Worker {
				return r.State
			}
			return ""
		})
		equal(f.t, "it has the volume", locked(f, func() bool { return s.active.volume != nil }), true)
	})
}
