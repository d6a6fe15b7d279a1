package gateway

import (
	"context"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/names"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

const (
	// keepOpenInterval is well within the time after which the scheduler deletes a helper.
	keepOpenInterval = 10 * time.Second
	// helperDeadline bounds the start of a helper, and its commit.
	helperDeadline = time.Hour
	// stallLimit is how long a call may keep a volume while nothing moves.
	stallLimit = 10 * time.Minute
)

// toGuest sends a call to its sandbox, or for a volume's files to a helper that lasts as long as the call.
func (g *gateway) toGuest(ctx context.Context, call *relay.Call) error {
	volume, forVolume := strings.CutPrefix(call.SandboxID(), names.VolumePrefix)
	if !forVolume {
		return g.toWorker(ctx, call)
	}
	writes, err := writesVolume(call)
	if err != nil {
		return err
	}
	// Not cut short with the call, since a helper that no one closes would keep the volume for a while.
	lasting, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	h, err := g.openHelper(lasting, &fleetv1.OpenVolumeRequest{
		Tenant:      callerOf(ctx).Tenant,
		Volume:      volume,
		Write:       writes,
		CommitFirst: rpcmeta.Get(ctx, rpcmeta.CommitFirst) != "",
	})
	if err != nil {
		return err
	}
	defer g.routes.forget(h.key)
	defer func() { _ = h.close(lasting, false) }() // Then its deadline ends it.
	call.Moved = func() { h.wantFor(stallLimit) }
	call.Moved()
	go h.keepOpen(lasting)
	if writes {
		call.BeforeReply = func() error { return h.close(lasting, true) }
	}
	call.First.ProtoReflect().Set(sandboxField(call), protoreflect.ValueOfString(h.key.id))
	return g.toWorker(ctx, call)
}

// writesVolume fails for the calls that a volume does not take.
func writesVolume(call *relay.Call) (bool, error) {
	switch call.First.(type) {
	case *airlockv1.ReadFileRequest, *airlockv1.StatFileRequest, *airlockv1.ListFilesRequest,
		*airlockv1.ReadArchiveRequest:
		return false, nil
	case *airlockv1.WriteFileRequest, *airlockv1.MakeFolderRequest, *airlockv1.MoveFileRequest,
		*airlockv1.UpdateFileRequest, *airlockv1.RemoveFileRequest, *airlockv1.WriteArchiveRequest:
		return true, nil
	}
	return false, apierr.Invalid.New("%s needs a sandbox; create one with the volume attached", call.Method.Name())
}

// helper is a sandbox that serves a volume's files.
type helper struct {
	directory fleetv1.DirectoryServiceClient
	key       sandboxKey
	closed    bool
	// wanted is the time until which it is kept open.
	wanted atomic.Pointer[time.Time]
}

func (h *helper) wantFor(d time.Duration) { h.wanted.Store(new(time.Now().Add(d))) }

func (g *gateway) openHelper(ctx context.Context, req *fleetv1.OpenVolumeRequest) (*helper, error) {
	ctx, cancel := context.WithTimeout(ctx, helperDeadline)
	defer cancel()
	opened, err := g.routes.directory.OpenVolume(ctx, req)
	if err != nil {
		return nil, err
	}
	return &helper{directory: g.routes.directory, key: sandboxKey{req.Tenant, opened.SandboxId}}, nil
}

func (h *helper) keepOpen(ctx context.Context) {
	for daemon.Sleep(ctx, keepOpenInterval) && time.Now().Before(*h.wanted.Load()) {
		asking, cancel := context.WithTimeout(ctx, keepOpenInterval)
		// If all of these fail, the helper ends, and the call with it.
		_, _ = h.directory.KeepVolumeOpen(asking, &fleetv1.KeepVolumeOpenRequest{Tenant: h.key.tenant, SandboxId: h.key.id})
		cancel()
	}
}

// close does nothing once it has succeeded.
func (h *helper) close(ctx context.Context, commit bool) error {
	if h.closed {
		return nil
	}
	h.wantFor(helperDeadline)
	ctx, cancel := context.WithTimeout(ctx, helperDeadline)
	defer cancel()
	req := &fleetv1.CloseVolumeRequest{Tenant: h.key.tenant, SandboxId: h.key.id, Commit: commit}
	_, err := h.directory.CloseVolume(ctx, req)
	h.closed = err == nil
	return err
}
