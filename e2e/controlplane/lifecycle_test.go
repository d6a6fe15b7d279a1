package controlplane

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const diskAtTimeout = `{"autoPause": true, "autoPauseMemory": false}`

var errStore = apierr.StoreFailed.New("the store is down")

// settings is all of a sandbox that a pause or a connect may change.
func (p *plane) settings(id string) string {
	sb := p.get(id)
	return fmt.Sprint(sb.State, sb.ExpireTime.AsTime(), sb.Labels, sb.DiskOnly)
}

// wantTTL takes zero for no deadline.
func (p *plane) wantTTL(id string, want time.Duration) {
	p.t.Helper()
	var left time.Duration
	if deadline := p.get(id).ExpireTime; deadline != nil {
		left = time.Until(deadline.AsTime())
	}
	if left > want || left < want-time.Minute || (left == 0) != (want == 0) {
		p.t.Errorf("the deadline is %s away, want %s", left, want)
	}
}

// timeOut has a sandbox's deadline suspend it.
func (p *plane) timeOut(id string) {
	p.post(http.StatusNoContent, id, "timeout", `{"timeout": 1}`)
	p.awaitState(id, airlockv1.Sandbox_SUSPENDED)
}

func (p *plane) idleOut(id string) {
	check(p.t, p.update(id, &airlockv1.Sandbox{IdleSuspend: durationpb.New(time.Hour)}, "idle_suspend"))
	p.worker.reportIdle(id)
	p.awaitState(id, airlockv1.Sandbox_SUSPENDED)
}

func (p *plane) connectsFromDisk(id string) bool {
	p.post(http.StatusCreated, id, "connect", "")
	return p.worker.vm(id).fromDisk
}

func TestAPauseIsWholeOrNothing(t *testing.T) {
	shared := startPlane(t, 1)
	for _, dies := range []string{"", "gateway-1", "scheduler-1"} {
		for _, failure := range []error{errStore, nil} {
			t.Run(fmt.Sprintf("killed=%s,fails=%t", dies, failure != nil), func(t *testing.T) {
				p := shared.in(t)
				id := p.createE2B(`{"timeout": 3600}`)
				before := p.settings(id)
				capture := p.worker.hold(id, "capture")
				paused := p.beginPost(id, "pause", `{"memory": false}`)
				<-capture.reached
				if dies != "" {
					p.kill(dies)
				}
				capture.release(failure)
				equal(t, "the pause succeeded", <-paused == http.StatusNoContent, dies == "" && failure == nil)
				if dies != "" {
					p.start(dies)
				}
				if failure != nil {
					p.awaitState(id, airlockv1.Sandbox_RUNNING)
					equal(t, "its settings", p.settings(id), before)
					return
				}
				p.awaitState(id, airlockv1.Sandbox_SUSPENDED)
				p.wantTTL(id, 0)
				equal(t, "booted from its disk", p.connectsFromDisk(id), true)
			})
		}
	}
}

func TestADeadlineWaitsForAPause(t *testing.T) {
	p := startPlane(t, 1)
	isGone := func(id string) func() bool {
		return func() bool {
			status, _ := p.tryE2B("GET", "/sandboxes/"+id, "")
			return status == http.StatusNotFound
		}
	}
	pauseSlowly := func() (string, *hold, <-chan int) {
		id := p.createE2B(`{"timeout": 3}`)
		capture := p.worker.hold(id, "capture")
		paused := p.beginPost(id, "pause", "")
		<-capture.reached
		return id, capture, paused
	}
	saved, succeeding, paused := pauseSlowly()
	unsaved, failing, _ := pauseSlowly()
	p.post(http.StatusNotFound, saved, "timeout", `{"timeout": 1}`)
	until(t, "a later deadline has passed", isGone(p.createE2B(`{"timeout": 3}`)))

	succeeding.release(nil)
	equal(t, "the pause", <-paused, http.StatusNoContent)
	p.wantTTL(saved, 0)
	p.post(http.StatusNotFound, saved, "timeout", `{"timeout": 1}`)
	p.post(http.StatusConflict, saved, "pause", "")

	equal(t, "the other's state", p.get(unsaved).State, airlockv1.Sandbox_SUSPENDING)
	failing.release(errStore)
	p.awaitState(unsaved, airlockv1.Sandbox_RUNNING)
	until(t, "a later deadline has passed", isGone(p.createE2B(`{"timeout": 1}`)))
	p.wantTTL(unsaved, time.Minute)
}

// awaitPostponement waits until a deadline that was near has moved, as it does when a call begins to wait its turn.
func (p *plane) awaitPostponement(id string) {
	until(p.t, "the deadline has moved", func() bool { return time.Until(p.get(id).ExpireTime.AsTime()) > 30*time.Second })
}

func TestADeadlineWaitsForAPauseThatWaitsItsTurn(t *testing.T) {
	p := startPlane(t, 1)
	id := p.createE2B(`{"timeout": 5}`)
	deadline := p.get(id).ExpireTime.AsTime()
	capture := p.worker.hold(id, "capture")
	snapshotted := p.beginPost(id, "snapshots", "{}")
	<-capture.reached
	paused := p.beginPost(id, "pause", "")
	p.awaitPostponement(id)
	until(t, "the first deadline has passed", func() bool { return time.Now().After(deadline) })
	capture.release(nil)
	equal(t, "the snapshot", <-snapshotted, http.StatusCreated)
	equal(t, "the pause", <-paused, http.StatusNoContent)
	p.wantTTL(id, 0)
}

func TestAPauseBehindATimeoutKeepsMemory(t *testing.T) {
	p := startPlane(t, 1)
	id := p.createE2B(diskAtTimeout)
	capture := p.worker.hold(id, "capture")
	p.post(http.StatusNoContent, id, "timeout", `{"timeout": 1}`)
	<-capture.reached
	paused := p.beginPost(id, "pause", "")
	p.awaitPostponement(id)
	capture.release(nil)
	equal(t, "the pause", <-paused, http.StatusNoContent)
	equal(t, "booted from its disk", p.connectsFromDisk(id), false)
}

func TestConnectMovesADeadlineOnlyLater(t *testing.T) {
	p := startPlane(t, 1)
	id := p.createE2B(`{"timeout": 3600}`)
	p.post(http.StatusOK, id, "connect", `{"timeout": 600}`)
	p.wantTTL(id, time.Hour)
	p.post(http.StatusOK, id, "connect", `{"timeout": 7200}`)
	p.wantTTL(id, 2*time.Hour)
	must(p.api.PauseSandbox(t.Context(), &airlockv1.PauseSandboxRequest{Id: id}))(t)
	p.post(http.StatusCreated, id, "connect", `{"timeout": 600, "memory": false}`)
	p.wantTTL(id, 2*time.Hour)

	// A deadline would delete one whose resume has failed.
	p.post(http.StatusNoContent, id, "pause", `{"memory": false}`)
	before := p.settings(id)
	p.worker.hold(id, "start").release(errStore)
	equal(t, "a failed connect succeeded", <-p.beginPost(id, "connect", "") == http.StatusCreated, false)
	equal(t, "its settings", p.settings(id), before)

	start := p.worker.hold(id, "start")
	p.beginPost(id, "connect", `{"timeout": 600}`)
	<-start.reached
	p.kill("gateway-1")
	start.release(nil)
	p.start("gateway-1")
	p.awaitState(id, airlockv1.Sandbox_RUNNING)
	p.wantTTL(id, 10*time.Minute)

	native := p.create(&airlockv1.CreateSandboxRequest{})
	p.suspend(native)
	p.post(http.StatusCreated, native, "connect", "")
	p.wantTTL(native, 0)
	p.suspend(native)
	req := &airlockv1.ResumeSandboxRequest{Id: native, AddDeadline: true}
	_, err := p.api.ResumeSandbox(t.Context(), req)
	equal(t, "add_deadline alone is refused", apierr.Invalid.Has(err), true)
	req.MinTtl = durationpb.New(time.Hour)
	equal(t, "the answer has the deadline", must(p.api.ResumeSandbox(t.Context(), req))(t).ExpireTime != nil, true)
}

func TestOnlyThePauseThatAskedGivesUpMemory(t *testing.T) {
	shared := startPlane(t, 1)
	pauseDisk := func(p *plane, id string) { p.post(http.StatusNoContent, id, "pause", `{"memory": false}`) }
	pause := func(p *plane, id string) { p.post(http.StatusNoContent, id, "pause", "") }
	timeOut, resume, suspend := (*plane).timeOut, (*plane).resume, (*plane).suspend
	type steps = []func(*plane, string)
	for name, c := range map[string]struct {
		create   string
		steps    steps
		fromDisk bool
	}{
		"a pause":                      {"{}", steps{pause}, false},
		"a pause without memory":       {"{}", steps{pauseDisk}, true},
		"a suspend after that":         {"{}", steps{pauseDisk, resume, suspend}, false},
		"a timeout":                    {`{"autoPause": true}`, steps{timeOut}, false},
		"a timeout without memory":     {diskAtTimeout, steps{timeOut}, true},
		"a pause before that timeout":  {diskAtTimeout, steps{pause}, false},
		"a suspend after that timeout": {diskAtTimeout, steps{timeOut, resume, suspend}, false},
		"idleness after that timeout":  {diskAtTimeout, steps{timeOut, resume, (*plane).idleOut}, false},
	} {
		t.Run(name, func(t *testing.T) {
			p := shared.in(t)
			id := p.createE2B(c.create)
			for _, step := range c.steps {
				step(p, id)
			}
			equal(t, "booted from its disk", p.connectsFromDisk(id), c.fromDisk)
		})
	}

	parent := shared.createE2B(diskAtTimeout)
	forked := must(shared.api.ForkSandbox(t.Context(), &airlockv1.ForkSandboxRequest{Id: parent}))(t)
	child := forked.Children[0].GetSandbox().GetId()
	shared.timeOut(child)
	equal(t, "a fork booted from its disk", shared.connectsFromDisk(child), true)
}
