package simulation

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/pkg/vmm"
	"github.com/airlock/airlock/services/worker"
)

// hostSandboxes is each worker's capacity. It is small, so that the fleet is often full.
const hostSandboxes = 5

// host is a machine that runs a worker. What is here outlives the worker's process.
// It is guarded by fleet.mu.
type host struct {
	fleet  *fleet
	name   string
	link   link
	booted time.Time
	// vms has those that run, and those that have ended and are still on the disk.
	vms    map[*vm]bool
	cache  map[string]*snapshot.Manifest
	egress *egressGateway
	// process is nil while no worker runs.
	process *workerProcess

	// These count the faults in force.
	fullDisks, brokenVMMs, storeOutages int
	// onConfigure, if set, is called before a guest is configured, and may fail that.
	onConfigure func(context.Context) error
	// onStart, if set, is called as each VM starts, and may fail the start.
	onStart func(sh shape.Shape) error
}

// workerProcess is one run of a worker. It is that worker's Host, Origins and Snapshots.
type workerProcess struct {
	// shared has the snapshots that children can start from before they are stored.
	shared sync.Map
	*endpoint
	host   *host
	worker *worker.Worker
	// life ends when the process is gone, and stop tells it to go.
	life      context.Context
	end, stop context.CancelFunc
}

// listener needs fleet.mu.
func (h *host) listener() *endpoint {
	if h.process == nil {
		return nil
	}
	return h.process.endpoint
}

// startWorker does nothing if one runs.
func (h *host) startWorker() {
	f := h.fleet
	if locked(f, func() bool { return h.process != nil }) {
		return
	}
	p := &workerProcess{endpoint: &endpoint{fleet: f, link: &h.link}, host: h}
	p.life, p.end = context.WithCancel(context.Background())
	running, stop := context.WithCancel(p.life)
	p.stop = stop
	size := shape.Default
	config := worker.Config{Name: h.name, Machine: h.name, Address: h.name + ".test:7704",
		Capacity: &fleetv1.Report_Capacity{
			Cpus:      hostSandboxes * size.CPUs,
			MemoryMib: hostSandboxes * size.MemoryMiB,
			Sandboxes: hostSandboxes,
		}}
	w, err := worker.Start(running, config, worker.Parts{Host: p, Origins: origins{p}, Snapshots: snapshots{p}, Bus: p})
	check(f.t, err)
	p.worker = w
	f.with(func() { h.process = p })
}

// killWorker needs fleet.mu. From here on nothing that the process does reaches anyone.
func (h *host) killWorker() {
	if h.process != nil {
		h.process.dead = true
		h.process.end()
		h.process = nil
	}
}

// stopWorker lets the worker end in good order.
func (h *host) stopWorker() {
	p := locked(h.fleet, func() *workerProcess { return h.process })
	if p == nil {
		return
	}
	p.stop()
	check(h.fleet.t, p.worker.Wait())
	h.fleet.with(h.killWorker)
}

// powerOff needs fleet.mu.
func (h *host) powerOff() {
	h.killWorker()
	for v := range h.vms {
		v.crash()
	}
	h.egress = nil
}

// powerOn starts whatever of the host is not running.
func (h *host) powerOn() {
	h.fleet.with(func() {
		if h.egress == nil {
			h.egress = &egressGateway{host: h, served: map[string]*fleetv1.ControlRequest{}}
		}
	})
	h.startWorker()
}

var errProcessGone = errors.New("the worker's process is gone")

// do makes a change to the host, unless the process is gone.
func (p *workerProcess) do(change func() error) error {
	return locked(p.fleet, func() error {
		if p.dead {
			return errProcessGone
		}
		return change()
	})
}

// work takes up to a time, and now and then so long that its order is repeated.
func (p *workerProcess) work(ctx context.Context, most time.Duration) error {
	d := locked(p.fleet, func() time.Duration {
		if p.fleet.chance.Float64() < p.fleet.weather.delay {
			most = 30 * most
		}
		return time.Millisecond + time.Duration(p.fleet.chance.Int64N(int64(most))).Truncate(time.Millisecond)
	})
	if !daemon.Sleep(ctx, d) {
		return ctx.Err()
	}
	return nil
}

func (p *workerProcess) VMM() vmm.Info { return vmm.Info{Name: "fake"} }

func (p *workerProcess) Uptime() time.Duration {
	return locked(p.fleet, func() time.Duration { return time.Since(p.host.booted) })
}

func (*workerProcess) PrivateBytes() int64 { return 0 }

func (p *workerProcess) Disk() worker.Disk {
	if locked(p.fleet, func() bool { return p.host.fullDisks > 0 }) {
		return worker.Disk{}
	}
	return worker.Disk{Free: 2 * int64(shape.Default.DiskMiB) << 20}
}

func (p *workerProcess) Recover() (found []worker.Recovered, _ error) {
	err := p.do(func() error {
		for v := range p.host.vms {
			switch {
			case v.owner == nil:
				v.remove()
			case v.life.Err() != nil:
				found = append(found, worker.Recovered{Owner: v.owner, Disk: p.handle(v)})
			default:
				found = append(found, worker.Recovered{Owner: v.owner, VM: p.handle(v)})
			}
		}
		return nil
	})
	return found, err
}

// startVM gives a running VM.
func (p *workerProcess) startVM(ctx context.Context, sh shape.Shape, with contents) (*vmHandle, error) {
	if err := p.work(ctx, 200*time.Millisecond); err != nil {
		return nil, err
	}
	if onStart := locked(p.fleet, func() func(shape.Shape) error { return p.host.onStart }); onStart != nil {
		if err := onStart(sh); err != nil {
			return nil, err
		}
	}
	v := &vm{host: p.host, writes: with.writes, startedWith: with.writes, volume: with.volume, diskMiB: int(sh.DiskMiB)}
	err := p.do(func() error {
		if p.host.brokenVMMs > 0 {
			return errors.New("the VMM did not start")
		}
		v.life, v.end = context.WithCancel(context.Background())
		p.host.vms[v] = true
		return nil
	})
	if err != nil {
		return nil, err
	}
	return p.handle(v), nil
}

// origins knows only the template "base".
type origins struct{ *workerProcess }

func (o origins) Start(ctx context.Context, sh shape.Shape, _ *origin.Stored) (worker.VM, error) {
	v, err := o.startVM(ctx, sh, contents{})
	if err != nil {
		return nil, err
	}
	return v, nil
}

func (o origins) Warm(ctx context.Context, sh shape.Shape, _ *origin.Stored) (worker.VM, error) {
	v, err := o.startVM(ctx, sh, contents{})
	if err != nil {
		return nil, err
	}
	return v, v.control(func() { v.paused = true })
}

func (origins) Templates() map[string]origin.Template {
	return map[string]origin.Template{template.Base: {Digest: "base"}}
}

func (origins) Decode(*fleetv1.StoredTemplate) (*origin.Stored, error)       { return nil, nil }
func (origins) LendNetwork(func(worker.VM, *fleetv1.Policy) (func(), error)) {}
func (origins) BaseSum() string                                              { return "" }
func (origins) PublishBase(context.Context, string) error                    { return errors.ErrUnsupported }
func (origins) Platform() *snapshotv1.Platform                               { return &snapshotv1.Platform{Vmm: "fake"} }
func (origins) OtherVersions() []string                                      { return nil }
func (origins) Ready() []shape.Shape                                         { return nil }
func (origins) Prepared(shape.Shape, *origin.Stored) bool                    { return true }
func (origins) Prepare(context.Context, shape.Shape, *origin.Stored) error   { return nil }
func (origins) Tidy([]string, int64)                                         {}
func (origins) Roots() [][]byte                                              { return nil }
func (origins) SetRoots([][]byte)                                            {}
