package gateway

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/names"
	"github.com/airlock/airlock/pkg/relay"
)

// withNames puts a sandbox's id in place of its name, so that all later steps see ids alone.
// It asks each time, since a name can pass to another sandbox at any moment.
func (g *gateway) withNames(next handler) handler {
	return func(ctx context.Context, call *relay.Call) error {
		req, field := call.First.ProtoReflect(), sandboxField(call)
		if field == nil || !names.Valid(req.Get(field).String()) {
			return next(ctx, call)
		}
		id, err := g.resolve(ctx, req.Get(field).String(), outlastsSandbox(call.First))
		if err != nil {
			return err
		}
		// Otherwise the call is refused as for any id that is unknown.
		if id != "" {
			req.Set(field, protoreflect.ValueOfString(id))
		}
		return next(ctx, call)
	}
}

// sandboxField is nil for a call that names no sandbox.
func sandboxField(call *relay.Call) protoreflect.FieldDescriptor {
	if call.Method.Parent().Name() == "SandboxService" {
		return call.Method.Input().Fields().ByName("id")
	}
	return call.Method.Input().Fields().ByName("sandbox_id")
}

// outlastsSandbox holds for the calls that have an answer once their sandbox is deleted. A delete has for its retry.
func outlastsSandbox(req proto.Message) bool {
	switch req.(type) {
	case *airlockv1.DeleteSandboxRequest, *airlockv1.ListEventsRequest, *airlockv1.ListEgressLogRequest,
		*airlockv1.ListSnapshotsRequest, *airlockv1.ListEgressSuggestionsRequest:
		return true
	}
	return false
}

func (g *gateway) resolve(ctx context.Context, name string, evenDeleted bool) (id string, _ error) {
	ctx, cancel := context.WithTimeout(ctx, lookupDeadline)
	defer cancel()
	req := &fleetv1.ResolveNameRequest{Tenant: callerOf(ctx).Tenant, Name: name, EvenDeleted: evenDeleted}
	resp, err := g.routes.directory.ResolveName(ctx, req)
	// A scheduler of an earlier release knows no names.
	if err != nil && status.Code(err) != codes.Unimplemented {
		return "", apierr.Unavailable.New(
			"the name %q cannot be looked up while the scheduler or its database is down; use the id, or try again", name)
	}
	return resp.GetSandboxId(), nil
}
