package simulation

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

// callPatience is how long a user waits for one try at a call.
const callPatience = time.Minute

// draw is the part of a step that the seed decides. Every step draws as much, so that
// the steps of a seed are the same whatever the fleet has made of the earlier ones.
type draw struct {
	kind, target, option int
	// offset is the time from the step's start, and length how long a fault lasts.
	offset, length time.Duration
	// lasting has a fault outlast the time after which a worker is given up.
	lasting bool
}

func newDraw(plan *rand.Rand) draw {
	millis := func(most time.Duration) time.Duration {
		return time.Duration(plan.Int64N(most.Milliseconds())) * time.Millisecond
	}
	d := draw{kind: plan.Int(), target: plan.Int(), option: plan.IntN(1 << 16), offset: millis(250 * time.Millisecond)}
	d.length = millis(4 * time.Second)
	d.lasting = plan.IntN(3) == 0
	return d
}

func pick[T any](from []T, n int) T { return from[n%len(from)] }

// retrying repeats a call under one idempotency key while its errors say to. The error is a refusal only if
// every try was one.
func retrying[Req, Resp any](
	f *fleet, tenant string, call func(context.Context, Req, ...grpc.CallOption) (Resp, error), req Req,
) (resp Resp, err error) {
	keyed := client.WithIdempotencyKey(as(tenant), fmt.Sprint("key-", locked(f, f.model.next)))
	allRefused := true
	for range 3 {
		ctx, cancel := context.WithTimeout(keyed, callPatience)
		resp, err = call(ctx, req)
		cancel()
		allRefused = allRefused && apierr.Refused(err)
		if !apierr.Unavailable.Has(err) && !apierr.Interrupted.Has(err) {
			break
		}
		time.Sleep(time.Second)
	}
	if !allRefused {
		return resp, apierr.Partly(err)
	}
	return resp, err
}

// action is something that a user does to a sandbox.
type action struct {
	name   string
	weight int
	do     func(f *fleet, s *sandboxModel, option int) error
}

var actions = []action{
	{"write", 12, func(f *fleet, s *sandboxModel, option int) error {
		ctx, cancel := context.WithTimeout(as(s.tenant), callPatience)
		defer cancel()
		return f.write(ctx, option%gateways, s)
	}},
	{"pause", 3, (*fleet).pause},
	{"resume", 3, (*fleet).resume},
	{"suspend", 3, (*fleet).suspend},
	{"snapshot", 2, (*fleet).snapshot},
	{"fork", 2, (*fleet).fork},
	{"rollback", 3, (*fleet).rollBack},
	{"restart", 3, (*fleet).restart},
	{"reboot", 2, (*fleet).reboot},
	{"resize", 2, (*fleet).resize},
	{"change rules", 3, (*fleet).changeRules},
	{"change checkpoints", 1, (*fleet).changeCheckpoints},
	{"commit", 3, (*fleet).commit},
	{"delete", 3, (*fleet).delete},
	{"delete a snapshot", 1, (*fleet).deleteSnapshot},
	{"drain", 1, (*fleet).drain},
}

// act makes one user's call in the background.
func (f *fleet) act(d draw) {
	const fewSandboxes = 6
	var weighted []action
	for _, a := range actions {
		weighted = append(weighted, slices.Repeat([]action{a}, a.weight)...)
	}
	a := pick(weighted, d.kind)
	s := locked(f, func() *sandboxModel {
		if len(f.model.created) <= d.target%fewSandboxes || d.option%16 == 0 {
			return nil
		}
		return pick(f.model.created, d.target/fewSandboxes)
	})
	// One sandbox at most writes the volume, so it gets more than its share of the calls.
	if writer := f.writer(); s != nil && writer != nil && (a.name == "commit" || d.option%5 == 0) {
		s = writer
	}
	if s == nil {
		s = &sandboxModel{tenant: pick(tenants, d.target)}
		a = action{name: "create", do: func(f *fleet, s *sandboxModel, option int) error {
			_, err := f.create(s.tenant, option)
			return err
		}}
	}
	f.calls.Go(func() {
		time.Sleep(d.offset)
		f.with(func() { f.note("%s %s begins", a.name, s.id) })
		err := a.do(f, s, d.option/16)
		f.with(func() {
			f.note("%s %s ends: %v", a.name, s.id, err)
			if err == nil {
				f.tally["answered: "+a.name]++
			}
		})
	})
}

// The options of a create, as bits.
const (
	withCheckpoints = 1 << iota
	withIdleRules
	withDeadline
	fromSnapshot
	withAutoRestart
	withVolume
)

func (f *fleet) create(tenant string, options int) (*sandboxModel, error) {
	req := &airlockv1.CreateSandboxRequest{Labels: map[string]string{"call": fmt.Sprint(locked(f, f.model.next))}}
	if options&withCheckpoints != 0 {
		req.CheckpointInterval = durationpb.New(5 * time.Second)
	}
	if options&withIdleRules != 0 {
		req.IdlePause = durationpb.New(6 * time.Second)
		req.IdleSuspend = durationpb.New(15 * time.Second)
	}
	if options&withDeadline != 0 {
		req.Ttl = durationpb.New(30 * time.Second)
		req.ExpireAction = airlockv1.Sandbox_SUSPEND
	}
	req.AutoRestart = options&withAutoRestart != 0
	var writes string
	if options&fromSnapshot != 0 {
		req.FromSnapshot, writes = f.someSnapshot(tenant, options)
	}
	if options&withVolume != 0 && tenant == volumeTenant && req.FromSnapshot == "" {
		req.Volumes = []*airlockv1.VolumeMount{{Volume: volumeName, Path: "/data"}}
	}
	sb, err := retrying(f, tenant, f.client.CreateSandbox, req)
	if apierr.VolumeInUse.Has(err) && apierr.Refused(err) {
		req.Volumes[0].ReadOnly = true
		sb, err = retrying(f, tenant, f.client.CreateSandbox, req)
	}
	if apierr.Refused(err) {
		made := column[string](f, "SELECT id FROM sandboxes WHERE labels->>'call' = $1 AND state <> 'deleted'",
			req.Labels["call"])
		if len(made) > 0 {
			f.with(func() { f.fail("a create was refused (%v), and has made %s", err, made) })
		}
	}
	if err != nil {
		return nil, err
	}
	return f.promise(sb, tenant, writes), nil
}

// promise takes a new sandbox into the model. It must begin with the writes.
func (f *fleet) promise(sb *airlockv1.Sandbox, tenant, writes string) *sandboxModel {
	f.mu.Lock()
	defer f.mu.Unlock()
	s := f.model.of(sb.Id)
	if s.active != nil && !strings.HasPrefix(s.active.startedWith, writes) {
		f.fail("lost writes: %s starts with %q, and its source had %q", s.active, s.active.startedWith, writes)
	}
	s.tenant = tenant
	s.promised = true
	s.writer = len(sb.Volumes) > 0 && !sb.Volumes[0].ReadOnly && !sb.Volumes[0].Copy
	s.checkpointed = sb.CheckpointInterval.AsDuration() > 0
	// A create is also answered with a sandbox that a fault has ended on the way.
	s.crashed = s.crashed || sb.State == airlockv1.Sandbox_FAILED || sb.State == airlockv1.Sandbox_LOST
	f.model.created = append(f.model.created, s)
	f.note("%s is %s on %s", sb.Id, sb.State, sb.Worker)
	return s
}

// someSnapshot gives no id if the tenant has none.
func (f *fleet) someSnapshot(tenant string, n int) (id, writes string) {
	ids := column[string](f, "SELECT id FROM snapshots WHERE tenant_id = $1 AND kind = 'asked' ORDER BY seq", tenant)
	f.mu.Lock()
	defer f.mu.Unlock()
	ids = slices.DeleteFunc(ids, func(id string) bool {
		_, known := f.model.snapshots[id]
		return !known
	})
	if len(ids) == 0 {
		return "", ""
	}
	id = pick(ids, n)
	return id, f.model.snapshots[id]
}

func (f *fleet) pause(s *sandboxModel, _ int) error {
	_, err := retrying(f, s.tenant, f.client.PauseSandbox, &airlockv1.PauseSandboxRequest{Id: s.id})
	return err
}

func (f *fleet) suspend(s *sandboxModel, _ int) error {
	wantCommitted := f.volumeSoFar(s)
	_, err := retrying(f, s.tenant, f.client.SuspendSandbox, &airlockv1.SuspendSandboxRequest{Id: s.id})
	return wantCommitted("suspend", err)
}

// resume also checks that a paused sandbox wakes under the rules on record, acknowledged or not.
func (f *fleet) resume(s *sandboxModel, _ int) error {
	before := f.row(s.id)
	sb, err := retrying(f, s.tenant, f.client.ResumeSandbox, &airlockv1.ResumeSandboxRequest{Id: s.id})
	if err == nil && before.State == "paused" && sb.State == airlockv1.Sandbox_RUNNING {
		f.acknowledgeRule(s, ruleNumber(before.Allow))
	}
	return err
}

func (f *fleet) acknowledgeRule(s *sandboxModel, number int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	s.rule = max(s.rule, number)
	if s.active != nil {
		f.model.observe(s.active)
	}
}

func (f *fleet) update(s *sandboxModel, to *airlockv1.Sandbox, field string) error {
	req := &airlockv1.UpdateSandboxRequest{Id: s.id, Sandbox: to,
		UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{field}}}
	_, err := retrying(f, s.tenant, f.client.UpdateSandbox, req)
	return err
}

var errSkipped = errors.New("there was nothing to do")

// changeRules makes one change of a sandbox at a time, so that the rules' numbers only grow.
func (f *fleet) changeRules(s *sandboxModel, _ int) error {
	number := locked(f, func() int {
		if s.changingRule {
			return 0
		}
		s.changingRule = true
		return f.model.next()
	})
	if number == 0 {
		return errSkipped
	}
	defer f.with(func() { s.changingRule = false })
	err := f.update(s, &airlockv1.Sandbox{Egress: &airlockv1.EgressPolicy{Allow: []string{ruleFor(number)}}}, "egress")
	if err == nil {
		f.acknowledgeRule(s, number)
	}
	return err
}

func (f *fleet) changeCheckpoints(s *sandboxModel, option int) error {
	interval := time.Duration(option%2) * 5 * time.Second
	f.with(func() { s.checkpointed = s.checkpointed || interval > 0 })
	return f.update(s, &airlockv1.Sandbox{CheckpointInterval: durationpb.New(interval)}, "checkpoint_interval")
}

// writesSoFar gives a function that says what a capture, begun from now on, must start with.
// That is nothing if the sandbox has gone back in time meanwhile.
func (f *fleet) writesSoFar(s *sandboxModel) func() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if s.active == nil {
		return func() string { return "" }
	}
	writes, epoch := s.active.writes, s.active.epoch
	return func() string {
		if f.row(s.id).Epoch != epoch {
			return ""
		}
		return writes
	}
}

func (f *fleet) snapshot(s *sandboxModel, _ int) error {
	earlier, wantCommitted := f.writesSoFar(s), f.volumeSoFar(s)
	made, err := retrying(f, s.tenant, f.client.CreateSnapshot, &airlockv1.CreateSnapshotRequest{SandboxId: s.id})
	if wantCommitted("snapshot", err) != nil {
		return err
	}
	want := earlier()
	got, stored := f.readSnapshots()[made.Id]
	f.with(func() {
		if !stored || !strings.HasPrefix(got, want) {
			f.fail("lost writes: snapshot %s has %q, and %s had %q", made.Id, got, s.id, want)
		}
		f.model.snapshots[made.Id] = got
	})
	return nil
}

func (f *fleet) deleteSnapshot(s *sandboxModel, option int) error {
	id, _ := f.someSnapshot(s.tenant, option)
	if id == "" {
		return errSkipped
	}
	f.with(func() { delete(f.model.snapshots, id) })
	_, err := retrying(f, s.tenant, f.client.DeleteSnapshot, &airlockv1.DeleteSnapshotRequest{Id: id})
	return err
}

func (f *fleet) fork(s *sandboxModel, option int) error {
	earlier := f.writesSoFar(s)
	// The label differs from the parent's, which marks the call that made the parent.
	req := &airlockv1.ForkSandboxRequest{Id: s.id, Count: new(int32(1 + option%2)), Labels: map[string]string{"call": ""}}
	resp, err := retrying(f, s.tenant, f.client.ForkSandbox, req)
	if err != nil {
		return err
	}
	for _, child := range resp.Children {
		if child.GetSandbox() == nil {
			err = apierr.FromProblem(child.GetProblem())
			continue
		}
		f.promise(child.GetSandbox(), s.tenant, earlier())
	}
	return err
}

func (f *fleet) rollBack(s *sandboxModel, option int) error {
	id, writes := f.someSnapshot(s.tenant, option)
	if id == "" {
		return errSkipped
	}
	f.with(func() { s.rollbackTargets[writes]++ })
	before := f.row(s.id)
	req := &airlockv1.RollbackSandboxRequest{Id: s.id, Snapshot: id, BootFromDisk: option%3 == 1}
	_, err := retrying(f, s.tenant, f.client.RollbackSandbox, req)
	if apierr.Refused(err) {
		f.with(func() { s.rollbackTargets[writes]-- })
	}
	if after := f.row(s.id); err == nil && after.Epoch == before.Epoch+1 {
		f.with(func() {
			if v := s.active; v != nil && v.Generation == after.Generation && !strings.HasPrefix(v.startedWith, writes) {
				f.fail("a rollback to %q was answered, and %s starts with %q", writes, v, v.startedWith)
			}
		})
	}
	return err
}

func (f *fleet) delete(s *sandboxModel, option int) error {
	req := &airlockv1.DeleteSandboxRequest{Id: s.id, DiscardUncommitted: option%3 == 1}
	wantCommitted := f.volumeSoFar(s)
	f.with(func() {
		s.doomed = true
		s.discarded = s.discarded || req.DiscardUncommitted
		f.model.created = slices.DeleteFunc(f.model.created, func(other *sandboxModel) bool { return other == s })
	})
	_, err := retrying(f, s.tenant, f.client.DeleteSandbox, req)
	if state := f.row(s.id).State; err == nil && state != "deleted" {
		f.with(func() { f.fail("the delete of %s was answered, and it is %s", s.id, state) })
	}
	return wantCommitted("delete", err)
}

// drain empties a worker, and opens it again.
func (f *fleet) drain(_ *sandboxModel, option int) error {
	name := pick(f.hosts, option).name
	_, err := retrying(f, "default", f.client.DrainWorker, &airlockv1.DrainWorkerRequest{Name: name})
	// settle does it too.
	_, _ = retrying(f, "default", f.client.UndrainWorker, &airlockv1.UndrainWorkerRequest{Name: name})
	return err
}
