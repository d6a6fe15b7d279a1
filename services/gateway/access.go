package gateway

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/names"
	"github.com/airlock/airlock/pkg/relay"
)

// caller is whose key a call came with.
type caller struct {
	*fleetv1.AuthenticateResponse
	key    *validKey
	secret string
}

// isVisitor holds for one who came to a public port with no key.
func (c *caller) isVisitor() bool { return c.KeyId == "public" }

type callerKey struct{}

func callerOf(ctx context.Context) *caller { return ctx.Value(callerKey{}).(*caller) }

// audience is who may call a service.
type audience int

const (
	tenants audience = iota
	operators
)

// permitted refuses what the caller's key is not for. Whose an object is, is for
// the service that has it to say.
func permitted(to audience, next handler) handler {
	return func(ctx context.Context, call *relay.Call) error {
		c := callerOf(ctx)
		if err := c.checkToken(call); err != nil {
			return err
		}
		if to == operators && !c.Operator && !mayConcernOwnTenant(call.First) {
			return apierr.Forbidden.New("%s needs an operator's key", call.Method.Name())
		}
		return next(ctx, call)
	}
}

func (c *caller) checkToken(call *relay.Call) error {
	if strings.HasPrefix(c.SandboxId, names.VolumePrefix) {
		if call.Method.Parent().Name() != "FileService" || call.SandboxID() != c.SandboxId {
			return apierr.Forbidden.New("this token can only use the files of %s", c.SandboxId)
		}
		return nil
	}
	sandbox, port, forPorts := strings.Cut(c.SandboxId, ":")
	connect, _ := call.First.(*airlockv1.ConnectPortRequest)
	switch {
	case forPorts && (connect.GetSandboxId() != sandbox || port != "0" && port != fmt.Sprint(connect.GetPort())):
		return apierr.Forbidden.New("this token can only connect to %s of sandbox %s", strings.Replace("port "+port, "port 0", "the ports", 1), sandbox)
	case sandbox != "" && openToTokenOf(call) != sandbox:
		return apierr.Forbidden.New("this token can only run commands in sandbox %s, use its files and ports, and read its state", sandbox)
	}
	return nil
}

// mayConcernOwnTenant holds for the operators' methods that the scheduler lets others
// use on what is their own.
func mayConcernOwnTenant(req proto.Message) bool {
	switch req.(type) {
	case *airlockv1.GetTenantRequest, *airlockv1.RevokeKeyRequest:
		return true
	}
	return false
}

// openToTokenOf names the sandbox whose token may make a call, if any may.
func openToTokenOf(call *relay.Call) string {
	switch req := call.First.(type) {
	case *airlockv1.GetSandboxRequest:
		return req.Id
	case *airlockv1.GetUsageRequest, *airlockv1.ListEventsRequest:
		return call.SandboxID()
	}
	if slices.Contains(relay.InSandbox, call.Method.Parent().(protoreflect.ServiceDescriptor)) {
		return call.SandboxID()
	}
	return ""
}
