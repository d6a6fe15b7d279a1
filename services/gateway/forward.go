package gateway

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

func (g *gateway) toScheduler(ctx context.Context, call *relay.Call) error {
	c := callerOf(ctx)
	tenant, hop := c.Tenant, relay.Hop{Conn: g.scheduler, Check: g.check}
	who := []string{rpcmeta.Tenant, tenant, rpcmeta.KeyID, c.KeyId}
	if c.Operator {
		who = append(who, rpcmeta.Operator, "yes")
	}
	switch req := call.First.(type) {
	case *airlockv1.CreateSandboxRequest:
		hop.CheckReply = func(wire []byte) error {
			var made airlockv1.Sandbox
			if proto.Unmarshal(wire, &made) == nil && made.State == airlockv1.Sandbox_RUNNING {
				g.routes.expect(sandboxKey{tenant, made.Id}, made.Worker)
			}
			return nil
		}
	case *airlockv1.UpdateSandboxRequest:
		if slices.Contains(req.UpdateMask.GetPaths(), "public_ports") {
			hop.CheckReply = func([]byte) error { return g.keys.catchUp(ctx) }
		}
	case *airlockv1.CreateKeyRequest, *airlockv1.CreateTokenRequest:
		who = append(who, rpcmeta.Seed, fmt.Sprintf("%x", sha256.Sum256([]byte("seed "+c.secret))))
	case *airlockv1.RevokeKeyRequest, *airlockv1.UpdateTenantRequest, *airlockv1.DeleteTenantRequest,
		*airlockv1.DeleteWorkerRequest:
		// So that here it holds from the answer on.
		hop.CheckReply = func([]byte) error { return g.keys.catchUp(ctx) }
	case *airlockv1.DeleteSandboxRequest, *airlockv1.RollbackSandboxRequest:
		// Before the answer, since a worker that is cut off would still take calls for the old VM.
		forget := func([]byte) error {
			g.routes.forget(sandboxKey{tenant, call.First.(interface{ GetId() string }).GetId()})
			return nil
		}
		hop.CheckReply = forget
		defer func() { _ = forget(nil) }()
	}
	return call.Forward(rpcmeta.Onward(ctx, who...), hop)
}

// toBroker holds back the answer to a change of a secret until the sandboxes that
// have it allow its new hosts, and no longer its old ones.
func (g *gateway) toBroker(ctx context.Context, call *relay.Call) error {
	tenant := callerOf(ctx).Tenant
	hop := relay.Hop{Conn: g.broker}
	switch req := call.First.(type) {
	case *airlockv1.SetSecretRequest:
		hop.CheckReply = func([]byte) error { return g.syncPolicies(ctx, tenant, req.Name) }
	case *airlockv1.DeleteSecretRequest:
		// It is detached by then, so nothing says which sandboxes had it.
		hop.CheckReply = func([]byte) error { return g.syncPolicies(ctx, tenant, "") }
	}
	return call.Forward(rpcmeta.Onward(ctx, rpcmeta.Tenant, tenant), hop)
}

// syncPolicies waits for the tenant's sandboxes that have a secret, or for all if none is named.
func (g *gateway) syncPolicies(ctx context.Context, tenant, secret string) error {
	req := &fleetv1.SyncPoliciesRequest{Tenant: tenant, Secret: secret}
	_, err := fleetv1.NewDirectoryServiceClient(g.scheduler).SyncPolicies(ctx, req)
	return err
}

// maxWakes bounds a call's tries at a sandbox that others keep putting to sleep.
const maxWakes = 32

// toWorker tries the route that it knows. If that was refused unread, it asks for
// the present one, has the sandbox woken, or finds the reason that it cannot be.
func (g *gateway) toWorker(ctx context.Context, call *relay.Call) error {
	key := sandboxKey{callerOf(ctx).Tenant, call.SandboxID()}
	if key.id == "" {
		return apierr.Invalid.New("sandbox_id: the call's first message must name the sandbox")
	}
	find, refused, confirm := g.routes.get, route{}, false
	for range maxWakes {
		r, err := find(ctx, key)
		if err == nil {
			err = g.along(ctx, call, key, r, confirm)
		}
		_, notSent := errors.AsType[*relay.NotSentError](err)
		switch stale := apierr.StaleRoute.Has(err); {
		case apierr.Asleep.Has(err):
			find = g.routes.wake
		case apierr.Unconfirmed.Has(err):
			find, confirm = g.routes.refresh, true
		case (stale || notSent) && r != refused:
			find, refused = g.routes.refresh, r
		case stale:
			return apierr.NotRunning.New("%s", apierr.Message(err))
		default:
			return err
		}
	}
	return apierr.Unavailable.New("sandbox %s was paused or suspended again each time that it woke; try again", key.id)
}

// confirmInterval bounds how long input can reach a copy that has been replaced.
const confirmInterval = time.Second

// along forwards a call. With confirm, the record has just given the route, and the
// call lasts only while it still does.
func (g *gateway) along(ctx context.Context, call *relay.Call, key sandboxKey, r route, confirm bool) error {
	hop := relay.Hop{Conn: r.conn, AwaitAccept: true, Check: g.check}
	placement := []string{rpcmeta.Tenant, key.tenant, rpcmeta.Generation, strconv.FormatInt(r.generation, 10)}
	if !confirm {
		return call.Forward(rpcmeta.Onward(ctx, placement...), hop)
	}
	confirmed, end := context.WithCancel(ctx)
	defer end()
	go func() {
		defer end()
		for daemon.Sleep(confirmed, confirmInterval) {
			asking, cancel := context.WithTimeout(confirmed, 2*confirmInterval)
			now, err := g.routes.directory.Locate(asking, &fleetv1.LocateRequest{Tenant: key.tenant, SandboxId: key.id, EvenPaused: true})
			if cancel(); err != nil || now.Generation != r.generation {
				return
			}
		}
	}()
	err := call.Forward(rpcmeta.Onward(confirmed, append(placement, rpcmeta.Confirmed, "yes")...), hop)
	if err != nil && confirmed.Err() != nil && ctx.Err() == nil {
		return apierr.Interrupted.New("sandbox %s may have been recovered on another worker during the call; try again", key.id)
	}
	return err
}
