package gateway

import (
	"context"
	"errors"
	"strconv"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

func (g *gateway) toScheduler(ctx context.Context, call *relay.Call) error {
	tenant := callerOf(ctx).Tenant
	if req, ok := call.First.(*airlockv1.DeleteSandboxRequest); ok {
		defer g.routes.forget(sandboxKey{tenant, req.Id})
	}
	return call.Forward(rpcmeta.Onward(ctx, rpcmeta.Tenant, tenant), relay.Hop{Conn: g.scheduler})
}

// toWorker tries the route that it knows. If that was refused unread, it asks
// for the present one, or for the reason that there is none.
func (g *gateway) toWorker(ctx context.Context, call *relay.Call) error {
	key := sandboxKey{callerOf(ctx).Tenant, call.SandboxID()}
	if key.id == "" {
		return apierr.Invalid.New("sandbox_id: the call's first message must name the sandbox")
	}
	var err error
	for _, find := range []func(context.Context, sandboxKey) (route, error){g.routes.get, g.routes.refresh} {
		var r route
		if r, err = find(ctx, key); err != nil {
			return err
		}
		onward := rpcmeta.Onward(ctx, rpcmeta.Tenant, key.tenant, rpcmeta.Generation, strconv.FormatInt(r.generation, 10))
		err = call.Forward(onward, relay.Hop{Conn: r.conn, AwaitAccept: true, Check: g.check})
		if _, notSent := errors.AsType[*relay.NotSentError](err); !notSent && !apierr.StaleRoute.Has(err) {
			return err
		}
	}
	if apierr.StaleRoute.Has(err) {
		return apierr.NotRunning.New("%s", apierr.Message(err))
	}
	return err
}
