package gateway

import (
	"context"
	"errors"
	"strconv"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

func (g *gateway) toScheduler(ctx context.Context, call *relay.Call) error {
	tenant := callerOf(ctx).Tenant
	hop := relay.Hop{Conn: g.scheduler}
	switch call.First.(type) {
	case *airlockv1.DeleteSandboxRequest, *airlockv1.RollbackSandboxRequest:
		// Before the answer, since a worker that is cut off would still take calls for the old VM.
		forget := func([]byte) error {
			g.routes.forget(sandboxKey{tenant, call.First.(interface{ GetId() string }).GetId()})
			return nil
		}
		hop.CheckReply = forget
		defer func() { _ = forget(nil) }()
	}
	return call.Forward(rpcmeta.Onward(ctx, rpcmeta.Tenant, tenant), hop)
}

// toBroker holds back the answer to a change of a secret until the sandboxes that
// have it allow its new hosts, and no longer its old ones.
func (g *gateway) toBroker(ctx context.Context, call *relay.Call) error {
	tenant := callerOf(ctx).Tenant
	hop := relay.Hop{Conn: g.broker}
	switch call.First.(type) {
	case *airlockv1.SetSecretRequest, *airlockv1.DeleteSecretRequest:
		hop.CheckReply = func([]byte) error {
			_, err := fleetv1.NewDirectoryServiceClient(g.scheduler).SyncPolicies(ctx, &fleetv1.SyncPoliciesRequest{Tenant: tenant})
			return err
		}
	}
	return call.Forward(rpcmeta.Onward(ctx, rpcmeta.Tenant, tenant), hop)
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
	find, refused := g.routes.get, route{}
	for range maxWakes {
		r, err := find(ctx, key)
		if err == nil {
			onward := rpcmeta.Onward(ctx, rpcmeta.Tenant, key.tenant, rpcmeta.Generation, strconv.FormatInt(r.generation, 10))
			err = call.Forward(onward, relay.Hop{Conn: r.conn, AwaitAccept: true, Check: g.check})
		}
		_, notSent := errors.AsType[*relay.NotSentError](err)
		switch stale := apierr.StaleRoute.Has(err); {
		case apierr.Asleep.Has(err):
			find = g.routes.wake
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
