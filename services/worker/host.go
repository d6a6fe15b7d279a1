package worker

import (
	"context"
	"encoding/json"
	"os"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/vmm"
	"github.com/airlock/airlock/services/worker/internal/snapshots"
)

// Host is the machine that a worker runs on. Run gives it the real one, and the
// fleet's simulation a fake, as with the other interfaces in this file.
type Host interface {
	VMM() vmm.Info
	// Uptime is the time since the host booted. Leases are measured in it.
	Uptime() time.Duration
	// Disk says what the host's VMs hold of its disk, and what is left for new ones.
	Disk() Disk
	// PrivateBytes is the memory that all its VMs really hold.
	PrivateBytes() int64
	// Recover adopts the VMs that an earlier process kept, and destroys all others.
	Recover() ([]Recovered, error)
	// DialEgress connects to the egress gateway beside the worker.
	DialEgress() (EgressConn, error)
}

// Disk is the state of a host's disk, in bytes.
type Disk struct {
	Held int64
	// Free leaves out the reserve. It is not above zero once the disk is nearly full.
	Free int64
}

// Recovered is a VM that an earlier process kept.
type Recovered struct {
	// Owner is what was passed to Keep.
	Owner json.RawMessage
	// VM is nil if it has ended meanwhile. Disk is then set.
	VM   VM
	Disk KeptDisk
	// NewNetwork is set if the egress gateway cannot have the VM's sockets.
	NewNetwork bool
}

// KeptDisk is what is left of a VM that has ended.
type KeptDisk interface {
	Remove() error
}

// EgressConn is a connection to an egress gateway.
type EgressConn interface {
	// Call fails with os.ErrDeadlineExceeded if the gateway takes the request and gives no answer.
	Call(req *fleetv1.ControlRequest, files ...*os.File) (*fleetv1.ControlReply, error)
	Close() error
}

// VM is a virtual machine with its guest. machine.Machine documents the methods.
type VM interface {
	Pause(ctx context.Context) error
	Resume(ctx context.Context) error
	PageOut(ctx context.Context) error
	ThrottledSince() time.Time
	Keep(owner any) error
	Destroy() error
	Kill()
	Fail(why error)
	Retire() (KeptDisk, error)
	DiskMiB() int
	Grow(ctx context.Context, mib int) error
	Usage() (machine.Usage, error)
	EgressFiles() ([]*os.File, error)

	Done() <-chan struct{}
	Ended() bool
	Reason() string
	Rebooted() bool
	Fault() error
	Stall() *machine.Stall
	Console() string

	Agent() grpc.ClientConnInterface
	ChargeRepliesTo(account budget.Account)
	AwaitAgent(ctx context.Context) error
	Configure(ctx context.Context, id machine.Identity) error
	Moved(ctx context.Context, id machine.Identity, another bool) error
	Trust(ctx context.Context, roots [][]byte) error
	SetClock(ctx context.Context) error
	DropCaches(ctx context.Context) error
	Sync(ctx context.Context) error
	SyncOwnDisk(ctx context.Context) error
	ShutDown(ctx context.Context) error
	MountVolume(ctx context.Context, mount *agentv1.Mount) error
	SyncVolumes(ctx context.Context) error
	StartSystemd(ctx context.Context) error
	// AwaitStart is origin.AwaitStart.
	AwaitStart(ctx context.Context, w *airlockv1.WarmStart) error
}

// Origins starts VMs from templates. A nil *origin.Stored stands for one of the host's
// own templates. origin.Store documents the methods that are not described here.
type Origins interface {
	// Decode reads a template as the scheduler sends it. It gives nil for nil.
	Decode(t *fleetv1.StoredTemplate) (*origin.Stored, error)
	// Start gives a running VM.
	Start(ctx context.Context, sh shape.Shape, t *origin.Stored) (VM, error)
	// Warm gives a paused VM for a pool.
	Warm(ctx context.Context, sh shape.Shape, t *origin.Stored) (VM, error)
	// BaseSum is the checksum of the disk of "base".
	BaseSum() string
	// PublishBase puts that disk into the object store, so that other workers can start what is built on it.
	PublishBase(ctx context.Context, storeID string) error
	// LendNetwork says how templates' start commands get a way out, until the function that lend returns is called.
	LendNetwork(lend func(VM, *fleetv1.Policy) (end func(), err error))

	Templates() map[string]origin.Template
	Platform() *snapshotv1.Platform
	OtherVersions() []string
	Ready() []shape.Shape
	Prepared(sh shape.Shape, t *origin.Stored) bool
	Prepare(ctx context.Context, sh shape.Shape, t *origin.Stored) error
	Tidy(gone []string, limit int64)
	Roots() [][]byte
	SetRoots(roots [][]byte)
}

// Snapshots moves VMs to the object store and back, through the worker's cache.
// Each placement is the one on whose behalf the tenant's key is asked for.
type Snapshots interface {
	// Serve has a VM's missing chunks fetched on behalf of a placement.
	Serve(p Placement, vm VM)
	// Capture returns once the snapshot is in the store.
	Capture(ctx context.Context, p Placement, vm VM, req CaptureRequest) (*fleetv1.SandboxStatus_Captured, error)
	// CaptureDisk is Capture for a kept disk. It calls none of the request's functions.
	CaptureDisk(ctx context.Context, p Placement, d KeptDisk, req CaptureRequest) (*fleetv1.SandboxStatus_Captured, error)
	// BootDisk gives a running VM, whose writes leave the kept disk as it is.
	BootDisk(ctx context.Context, p Placement, d KeptDisk, sh shape.Shape) (Restored, error)
	// AttachVolume puts a version of a volume behind one of a VM's spare drives.
	AttachVolume(ctx context.Context, p Placement, vm VM, v *fleetv1.Volume) error
	// Fetch makes sure that the cache has all in which a snapshot differs from a VM, which may be nil.
	Fetch(ctx context.Context, p Placement, vm VM, digest string) error
	// Restore gives a running VM.
	Restore(ctx context.Context, p Placement, req RestoreRequest) (Restored, error)
	// Trim brings the cache within its limit.
	Trim()
	// Cached lists the digests in the cache, and Drop removes one.
	Cached() []string
	Drop(digest string)
}

// CaptureRequest says how to capture a VM.
type CaptureRequest = snapshots.Request

// RestoreRequest says what to restore.
type RestoreRequest struct {
	// Digest names a stored snapshot. Without it, Shared is what a CaptureRequest had in Share.
	Digest, Shared string
	Shape          shape.Shape
	// FromDisk boots the snapshot's disk, without its memory.
	FromDisk bool
}

// Restored is a VM from a snapshot.
type Restored struct {
	VM VM
	// SandboxID is that of the sandbox that was captured.
	SandboxID string
	// Origin describes the template that it ran on.
	Origin *snapshotv1.Manifest
}
