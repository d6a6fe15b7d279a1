package worker

import (
	"context"
	"errors"
	"net"
	"os"
	"time"

	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/egressctl"
	"github.com/airlock/airlock/pkg/lease"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/pkg/unixsock"
	"github.com/airlock/airlock/pkg/vmm"
	"github.com/airlock/airlock/services/worker/internal/snapshots"
)

const (
	// egressDeadline bounds a call to the egress gateway, which is not trusted to answer.
	egressDeadline = 5 * time.Second
	// keyDeadline rides out a restart of the broker.
	keyDeadline = 15 * time.Second
)

// linuxHost is the real Host.
type linuxHost struct {
	machines     *machine.Host
	egressSocket string
}

func (h linuxHost) VMM() vmm.Info         { return h.machines.Driver().Info() }
func (h linuxHost) Uptime() time.Duration { return lease.Now() }

func (h linuxHost) PrivateBytes() int64 { return h.machines.PrivateBytes() }

func (h linuxHost) Disk() Disk {
	return Disk{Held: h.machines.HeldBytes(), Free: h.machines.FreeBytes()}
}

func (h linuxHost) Recover() ([]Recovered, error) {
	found, err := h.machines.Recover()
	if err != nil {
		return nil, err
	}
	recovered := make([]Recovered, len(found))
	for i, r := range found {
		recovered[i].Owner = r.Owner
		recovered[i].NewNetwork = r.NewNetwork
		if r.Machine != nil {
			recovered[i].VM = linuxVM{r.Machine}
		} else {
			recovered[i].Disk = r.Disk
		}
	}
	return recovered, nil
}

func (h linuxHost) DialEgress() (EgressConn, error) {
	conn, err := unixsock.Dial(context.Background(), h.egressSocket)
	if err != nil {
		return nil, err
	}
	return egressSocket{conn.(*net.UnixConn)}, nil
}

// egressSocket is the real EgressConn.
type egressSocket struct{ *net.UnixConn }

func (s egressSocket) Call(req *fleetv1.ControlRequest, files ...*os.File) (*fleetv1.ControlReply, error) {
	if err := s.SetDeadline(time.Now().Add(egressDeadline)); err != nil {
		return nil, err
	}
	if err := egressctl.Send(s.UnixConn, req, files...); err != nil {
		return nil, err
	}
	reply := new(fleetv1.ControlReply)
	_, err := egressctl.Receive(s.UnixConn, reply, 0)
	return reply, err
}

// linuxVM is the real VM.
type linuxVM struct{ *machine.Machine }

func (v linuxVM) Agent() grpc.ClientConnInterface { return v.Machine.Agent() }

func (v linuxVM) Retire() (KeptDisk, error) {
	disk, err := v.Machine.Retire()
	if err != nil {
		return nil, err
	}
	return disk, nil
}

func (v linuxVM) AwaitStart(ctx context.Context, w *airlockv1.WarmStart) error {
	return origin.AwaitStart(ctx, v.Machine, w)
}

// linuxOrigins is the real Origins.
type linuxOrigins struct {
	*origin.Store
	objects    objects.Store
	broker     fleetv1.TemplateKeyServiceClient
	publishing singleflight.Group
}

func (o *linuxOrigins) Decode(t *fleetv1.StoredTemplate) (*origin.Stored, error) {
	if t == nil {
		return nil, nil
	}
	version, err := template.Decode(t.Encoded)
	if err != nil {
		return nil, err
	}
	public := snapshot.Public(o.objects, t.StoreId)
	keys := func(ctx context.Context) (*snapshot.Space, error) {
		return public.AskForTemplates(ctx, o.broker, version.Tenant)
	}
	return &origin.Stored{Version: version, Public: public, Keys: keys, EgressCap: t.EgressCap}, nil
}

func (o *linuxOrigins) Start(ctx context.Context, sh shape.Shape, t *origin.Stored) (VM, error) {
	m, err := o.CloneStored(ctx, sh, t, false)
	if err != nil {
		return nil, err
	}
	return linuxVM{m}, nil
}

func (o *linuxOrigins) Warm(ctx context.Context, sh shape.Shape, t *origin.Stored) (VM, error) {
	m, err := o.CloneStored(ctx, sh, t, true)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(m.Trust(ctx, o.Roots()), origin.Warm(ctx, m), m.Foreground()); err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return linuxVM{m}, nil
}

func (o *linuxOrigins) LendNetwork(lend func(VM, *fleetv1.Policy) (func(), error)) {
	o.SetNetwork(func(m *machine.Machine, policy *fleetv1.Policy) (func(), error) { return lend(linuxVM{m}, policy) })
}

func (o *linuxOrigins) BaseSum() string { return o.Base().Sum }

func (o *linuxOrigins) PublishBase(ctx context.Context, storeID string) error {
	base := o.Base()
	_, err, _ := o.publishing.Do(storeID, func() (any, error) {
		return nil, snapshot.Public(o.objects, storeID).PutDisk(ctx, base.Sum, func() (string, error) {
			return base.Path, nil
		})
	})
	return err
}

// linuxSnapshots is the real Snapshots.
type linuxSnapshots struct {
	*snapshots.Store
	objects objects.Store
	broker  fleetv1.KeyServiceClient
}

// keys asks the broker each time, and only a placement's VM keeps the answer. So no key outlasts a placement here.
func (s linuxSnapshots) keys(p Placement) snapshots.Keys {
	return func(ctx context.Context) (*snapshot.Space, error) {
		ctx, cancel := context.WithTimeout(ctx, keyDeadline)
		defer cancel()
		req := &fleetv1.GetSnapshotKeyRequest{SandboxId: p.ID, Generation: p.Generation}
		key, err := s.broker.GetSnapshotKey(ctx, req, grpc.WaitForReady(true))
		if err != nil {
			return nil, apierr.Unavailable.New("the broker gave no key for the snapshot (%s); try again", apierr.Message(err))
		}
		return snapshot.Private(s.objects, key.StoreId, key.KeyId, key.Key), nil
	}
}

func (s linuxSnapshots) Serve(p Placement, vm VM) {
	vm.(linuxVM).OfferSource(s.keys(p).Source())
	vm.(linuxVM).OfferKeys(s.keys(p))
}

func (s linuxSnapshots) Capture(
	ctx context.Context, p Placement, vm VM, req CaptureRequest,
) (*fleetv1.SandboxStatus_Captured, error) {
	space, err := s.keys(p)(ctx)
	if err != nil {
		return nil, err
	}
	if req.VolumesOnly {
		return s.CaptureVolumes(ctx, vm.(linuxVM).Machine, space, req)
	}
	return s.Store.Capture(ctx, vm.(linuxVM).Machine, space, req)
}

func (s linuxSnapshots) CaptureDisk(
	ctx context.Context, p Placement, d KeptDisk, req CaptureRequest,
) (*fleetv1.SandboxStatus_Captured, error) {
	space, err := s.keys(p)(ctx)
	if err != nil {
		return nil, err
	}
	if req.VolumesOnly {
		return s.CaptureKeptVolumes(ctx, d.(*machine.Disk), space, req)
	}
	return s.Store.CaptureDisk(ctx, d.(*machine.Disk), space, req)
}

func (s linuxSnapshots) AttachVolume(ctx context.Context, p Placement, vm VM, v *fleetv1.Volume) error {
	return s.Store.AttachVolume(ctx, vm.(linuxVM).Machine, v, s.keys(p))
}

func (s linuxSnapshots) BootDisk(ctx context.Context, p Placement, d KeptDisk, sh shape.Shape) (Restored, error) {
	m, described, err := s.Store.BootDisk(ctx, d.(*machine.Disk), sh, s.keys(p))
	if err != nil {
		return Restored{}, err
	}
	return Restored{VM: linuxVM{m}, SandboxID: p.ID, Origin: described.Manifest}, nil
}

func (s linuxSnapshots) Fetch(ctx context.Context, p Placement, vm VM, digest string) error {
	local, err := s.Open(ctx, digest, s.keys(p).Source())
	if err != nil {
		return err
	}
	defer local.Release()
	if vm == nil {
		return local.Complete(ctx, nil)
	}
	// Damage to a chunk that the VM has too would cost it no more after a rollback than before.
	return local.Complete(ctx, vm.(linuxVM).Lacking())
}

func (s linuxSnapshots) Restore(ctx context.Context, p Placement, req RestoreRequest) (Restored, error) {
	open, name := s.Open, req.Digest
	if name == "" {
		open, name = s.OpenShared, req.Shared
	}
	fetching, end := telemetry.Phase(ctx, "snapshot.fetch")
	local, err := open(fetching, name, s.keys(p).Source())
	end(err)
	if err != nil {
		return Restored{}, err
	}
	m, err := local.Start(ctx, req.Shape, req.FromDisk)
	if err != nil {
		return Restored{}, err
	}
	return Restored{VM: linuxVM{m}, SandboxID: local.SandboxID, Origin: local.Origin.Manifest}, nil
}
