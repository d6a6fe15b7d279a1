package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	ops "github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	"github.com/go-openapi/runtime"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/unixsock"
	"github.com/airlock/airlock/pkg/vmm"
)

const (
	apiSocket = "/airlock-firecracker.sock"
	// maxAnswerBytes bounds what a compromised VMM can make us hold.
	maxAnswerBytes = 64 << 10
)

// api is Firecracker's API, through the SDK's generated client. The SDK's
// Machine and Client types are left aside: they turn seccomp off by default,
// poll slowly, cut calls short at 500 ms and tie the VM to a context.
type api struct {
	process   *confine.Process
	http      *http.Transport
	transport *openapi.Runtime
	ops       ops.ClientIface
}

func newAPI(process *confine.Process) *api {
	a := &api{process: process}
	a.http = &http.Transport{
		MaxResponseHeaderBytes: maxAnswerBytes,
		DialContext:            func(ctx context.Context, _, _ string) (net.Conn, error) { return a.dial(ctx) },
	}
	a.transport = openapi.NewWithClient(client.DefaultHost, client.DefaultBasePath, client.DefaultSchemes, &http.Client{Transport: a})
	a.ops = client.New(a.transport, strfmt.Default).Operations
	return a
}

// RoundTrip bounds each answer.
func (a *api) RoundTrip(r *http.Request) (*http.Response, error) {
	resp, err := a.http.RoundTrip(r)
	if err == nil {
		resp.Body = http.MaxBytesReader(nil, resp.Body, maxAnswerBytes)
	}
	return resp, err
}

func (a *api) dial(ctx context.Context) (net.Conn, error) {
	select {
	case <-a.process.Done(): // Its number may be another's by now.
		return nil, errExited
	default:
		return unixsock.Dial(ctx, fmt.Sprintf("/proc/%d/root%s", a.process.PID(), apiSocket))
	}
}

var errExited = errors.New("the VMM has exited")

// await waits for the socket to appear.
func (a *api) await(ctx context.Context) error {
	for {
		conn, err := a.dial(ctx)
		if err == nil {
			return conn.Close()
		}
		if errors.Is(err, errExited) || ctx.Err() != nil {
			return errors.Join(err, ctx.Err())
		}
		time.Sleep(time.Millisecond)
	}
}

func (a *api) boot(ctx context.Context, spec vmm.Spec, args string) error {
	if _, err := a.ops.PutMachineConfiguration(ops.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(&models.MachineConfiguration{
		VcpuCount: new(int64(spec.CPUs)), MemSizeMib: new(int64(spec.MemoryMiB)), Smt: new(false), TrackDirtyPages: true,
	})); err != nil {
		return explain(err)
	}
	if _, err := a.ops.PutGuestBootSource(ops.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(&models.BootSource{
		KernelImagePath: new(vmm.JailKernel), InitrdPath: vmm.JailInitrd, BootArgs: args,
	})); err != nil {
		return explain(err)
	}
	for i, disk := range spec.Disks {
		id := fmt.Sprint("disk", i)
		cache := models.DriveCacheTypeUnsafe
		if disk.Flushes {
			cache = models.DriveCacheTypeWriteback
		}
		if _, err := a.ops.PutGuestDriveByID(ops.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(id).WithBody(&models.Drive{
			DriveID: &id, PathOnHost: new(vmm.JailDisk(i)), IsReadOnly: new(!disk.Writable), IsRootDevice: new(false),
			CacheType: &cache,
		})); err != nil {
			return explain(err)
		}
	}
	for _, link := range guest.Links {
		if _, err := a.ops.PutGuestNetworkInterfaceByID(ops.NewPutGuestNetworkInterfaceByIDParamsWithContext(ctx).WithIfaceID(link.Tap).WithBody(&models.NetworkInterface{
			IfaceID: &link.Tap, HostDevName: &link.Tap, GuestMac: link.GuestMAC.String(),
		})); err != nil {
			return explain(err)
		}
	}
	// It never inflates. The guest reports what it has freed, and the host takes that back.
	balloon := map[string]any{"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true}
	if err := a.put(ctx, "/balloon", balloon, &ops.PutBalloonReader{}); err != nil {
		return err
	}
	_, err := a.ops.CreateSyncAction(ops.NewCreateSyncActionParamsWithContext(ctx).WithInfo(&models.InstanceActionInfo{
		ActionType: new(models.InstanceActionInfoActionTypeInstanceStart),
	}))
	return explain(err)
}

func (a *api) load(ctx context.Context) error {
	return a.put(ctx, "/snapshot/load", map[string]any{
		"snapshot_path":     vmm.JailState,
		"mem_backend":       map[string]string{"backend_type": "File", "backend_path": vmm.JailMemory},
		"track_dirty_pages": true,
	}, &ops.LoadSnapshotReader{})
}

// put is for bodies whose fields are newer than the SDK.
func (a *api) put(ctx context.Context, path string, body map[string]any, reader runtime.ClientResponseReader) error {
	_, err := a.transport.SubmitContext(ctx, &runtime.ClientOperation{
		ID: path, Method: http.MethodPut, PathPattern: path,
		ProducesMediaTypes: []string{runtime.JSONMime}, ConsumesMediaTypes: []string{runtime.JSONMime},
		Params: runtime.ClientRequestWriterFunc(func(r runtime.ClientRequest, _ strfmt.Registry) error {
			return errors.Join(r.SetTimeout(0), r.SetBodyParam(body))
		}),
		Reader: reader,
	})
	return explain(err)
}

func (a *api) limitDisks(ctx context.Context, spec vmm.Spec) error {
	// A bucket of size zero is no limit.
	bucket := func(size int64) *models.TokenBucket {
		return &models.TokenBucket{Size: &size, RefillTime: new(int64(1000))}
	}
	for i, disk := range spec.Disks {
		if id := fmt.Sprint("disk", i); disk.Writable {
			if _, err := a.ops.PatchGuestDriveByID(ops.NewPatchGuestDriveByIDParamsWithContext(ctx).WithDriveID(id).WithBody(&models.PartialDrive{
				DriveID: &id, RateLimiter: &models.RateLimiter{Bandwidth: bucket(spec.DiskRate.Bytes), Ops: bucket(spec.DiskRate.Operations)},
			})); err != nil {
				return explain(err)
			}
		}
	}
	return nil
}

func (a *api) reopenDisk(ctx context.Context, n int) error {
	id := fmt.Sprint("disk", n)
	drive := &models.PartialDrive{DriveID: &id, PathOnHost: vmm.JailDisk(n)}
	_, err := a.ops.PatchGuestDriveByID(ops.NewPatchGuestDriveByIDParamsWithContext(ctx).WithDriveID(id).WithBody(drive))
	return explain(err)
}

func (a *api) setState(ctx context.Context, state string) error {
	_, err := a.ops.PatchVM(ops.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: &state}))
	return explain(err)
}

func (a *api) paused(ctx context.Context) (bool, error) {
	info, err := a.ops.DescribeInstance(ops.NewDescribeInstanceParamsWithContext(ctx))
	if err != nil {
		return false, explain(err)
	}
	state := info.Payload.State
	return state != nil && *state == models.InstanceInfoStatePaused, nil
}

func (a *api) capture(ctx context.Context, kind string) error {
	_, err := a.ops.CreateSnapshot(ops.NewCreateSnapshotParamsWithContext(ctx).WithBody(&models.SnapshotCreateParams{
		SnapshotPath: new(vmm.JailCaptureState), MemFilePath: new(vmm.JailCaptureMemory), SnapshotType: kind,
	}))
	return explain(err)
}

func explain(err error) error {
	var refusal interface{ GetPayload() *models.Error }
	if errors.As(err, &refusal) && refusal.GetPayload() != nil {
		return fmt.Errorf("firecracker refused: %s", refusal.GetPayload().FaultMessage)
	}
	if err != nil {
		return fmt.Errorf("firecracker: %w", err)
	}
	return nil
}
