package simulation

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/services/worker"
)

// vm is a fake VM. Its guest is a text that only grows. It is guarded by fleet.mu.
type vm struct {
	host   *host
	life   context.Context
	end    context.CancelFunc
	paused bool
	// writes is all that the guest holds, and startedWith what it held at first.
	writes, startedWith string
	epoch               int32
	// diskMiB is its disk's size. rebooted is set if its guest ended it so.
	diskMiB  int
	rebooted bool
	// volume is nil if it has none.
	volume *fakeVolume
	// syncTakes is how long its guest draws out a sync of that.
	syncTakes time.Duration

	// These are set once a worker has made it a sandbox's.
	owner json.RawMessage
	worker.Placement
	// endangered is set once a fault could have made the fleet give its worker up.
	endangered bool
}

func (v *vm) String() string {
	return fmt.Sprintf("the VM of %s on %s (generation %d, epoch %d)", v.ID, v.host.name, v.Generation, v.epoch)
}

// crash ends the VM behind its worker's back.
func (v *vm) crash() {
	v.end()
	v.endanger()
	if v.owner != nil {
		v.host.fleet.model.of(v.ID).crashed = true
	}
}

// endanger also marks the VM that last acted, if v has taken over all its writes and has not acted yet.
func (v *vm) endanger() {
	v.endangered = true
	if v.owner == nil {
		return
	}
	last := v.host.fleet.model.of(v.ID).active
	if last != nil && v.Generation > last.Generation && v.startedWith == last.writes {
		last.endangered = true
	}
}

func (v *vm) remove() {
	v.end()
	delete(v.host.vms, v)
}

// vmHandle is one worker process's hold on a VM. It is a worker.VM.
type vmHandle struct {
	*vm
	process *workerProcess
	// held ends with the VM, or with the process.
	held context.Context
}

func (p *workerProcess) handle(v *vm) *vmHandle {
	held, release := context.WithCancel(v.life)
	stop := context.AfterFunc(p.life, release)
	context.AfterFunc(held, func() { stop() })
	return &vmHandle{vm: v, process: p, held: held}
}

var errVMEnded = errors.New("the VM has ended")

// control changes a VM that is still there, and then looks at who can act.
func (h *vmHandle) control(change func()) error {
	return h.process.do(func() error {
		if h.life.Err() != nil {
			return errVMEnded
		}
		change()
		h.host.fleet.model.observe(h.vm)
		return nil
	})
}

// slowly is control for a step that takes time.
func (h *vmHandle) slowly(ctx context.Context, change func()) error {
	if err := h.process.work(ctx, 10*time.Millisecond); err != nil {
		return err
	}
	return h.control(change)
}

func (h *vmHandle) Pause(ctx context.Context) error { return h.slowly(ctx, func() { h.paused = true }) }
func (h *vmHandle) Resume(ctx context.Context) error {
	return h.slowly(ctx, func() { h.paused = false })
}

func (h *vmHandle) Configure(ctx context.Context, id machine.Identity) error {
	if before := locked(h.host.fleet, func() func(context.Context) error { return h.host.onConfigure }); before != nil {
		if err := before(ctx); err != nil {
			return err
		}
	}
	return h.slowly(ctx, func() { h.epoch = id.Epoch })
}

func (h *vmHandle) Moved(ctx context.Context, id machine.Identity, _ bool) error {
	return h.Configure(ctx, id)
}

func (h *vmHandle) Keep(owner any) error {
	data, err := json.Marshal(owner)
	if err != nil {
		return err
	}
	var p worker.Placement
	if err := json.Unmarshal(data, &p); err != nil {
		return err
	}
	return h.control(func() {
		h.owner = data
		h.Placement = p
	})
}

func (h *vmHandle) Destroy() error {
	return h.process.do(func() error {
		h.remove()
		return nil
	})
}

func (h *vmHandle) Kill()      { _ = h.control(h.end) }
func (h *vmHandle) Fail(error) { h.Kill() }

// Retire leaves the VM on its host, as the disk.
func (h *vmHandle) Retire() (worker.KeptDisk, error) {
	return h, h.process.do(func() error {
		h.end()
		return nil
	})
}

func (h *vmHandle) Remove() error { return h.Destroy() }

func (h *vmHandle) DiskMiB() int { return locked(h.host.fleet, func() int { return h.diskMiB }) }

func (h *vmHandle) Grow(ctx context.Context, mib int) error {
	return h.slowly(ctx, func() { h.diskMiB = max(h.diskMiB, mib) })
}

func (h *vmHandle) Rebooted() bool { return locked(h.host.fleet, func() bool { return h.rebooted }) }

func (h *vmHandle) ShutDown(ctx context.Context) error {
	return h.process.work(ctx, 200*time.Millisecond)
}

func (h *vmHandle) SyncOwnDisk(context.Context) error                      { return nil }
func (h *vmHandle) StartSystemd(context.Context) error                     { return nil }
func (h *vmHandle) AwaitStart(context.Context, *airlockv1.WarmStart) error { return nil }

// contents is what a capture keeps of a VM.
type contents struct {
	writes string
	volume *fakeVolume
}

// save reads a paused guest.
func (h *vmHandle) save(into *contents) (err error) {
	gone := h.control(func() {
		switch {
		case !h.paused:
			h.host.fleet.fail("%s was saved while it ran", h.vm)
		case h.host.fullDisks > 0:
			err = apierr.DiskFull.New("the worker's disk has no room for the snapshot")
		}
		*into = contents{h.writes, h.volume}
		h.host.fleet.model.of(h.ID).captured[h.writes] = true
	})
	return errors.Join(gone, err)
}

func (h *vmHandle) PageOut(context.Context) error         { return nil }
func (h *vmHandle) DropCaches(context.Context) error      { return nil }
func (h *vmHandle) ThrottledSince() time.Time             { return time.Time{} }
func (h *vmHandle) Done() <-chan struct{}                 { return h.held.Done() }
func (h *vmHandle) Ended() bool                           { return h.held.Err() != nil }
func (h *vmHandle) Fault() error                          { return nil }
func (h *vmHandle) Stall() *machine.Stall                 { return nil }
func (h *vmHandle) Reason() string                        { return "the simulation ended it" }
func (h *vmHandle) Console() string                       { return "" }
func (h *vmHandle) Usage() (machine.Usage, error)         { return machine.Usage{}, nil }
func (h *vmHandle) EgressFiles() ([]*os.File, error)      { return nil, nil }
func (h *vmHandle) Agent() grpc.ClientConnInterface       { return idleAgent{} }
func (h *vmHandle) ChargeRepliesTo(budget.Account)        {}
func (h *vmHandle) AwaitAgent(context.Context) error      { return nil }
func (h *vmHandle) Trust(context.Context, [][]byte) error { return nil }
func (h *vmHandle) SetClock(context.Context) error        { return nil }
func (h *vmHandle) Sync(context.Context) error            { return nil }

// idleAgent answers every call with an empty message, so its guest is never busy by itself.
type idleAgent struct{ grpc.ClientConnInterface }

func (idleAgent) Invoke(context.Context, string, any, any, ...grpc.CallOption) error { return nil }
