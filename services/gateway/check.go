package gateway

import (
	"context"
	"errors"
	"strings"

	"buf.build/go/protovalidate"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/relay"
)

// newValidator compiles the rules of the main job now, and others on first use.
func newValidator() (protovalidate.Validator, error) {
	return protovalidate.New(protovalidate.WithFailFast(), protovalidate.WithMessages(&airlockv1.CreateSandboxRequest{}, &airlockv1.ExecRequest{}))
}

func (g *gateway) checked(next handler) handler {
	return func(ctx context.Context, call *relay.Call) error {
		if err := g.check(call.First); err != nil {
			return err
		}
		return next(ctx, call)
	}
}

// check applies the rules in the .proto files. It refuses unknown fields too,
// since ignoring a limit that a newer client asked for would be worse.
func (g *gateway) check(req proto.Message) error {
	if err := checkCommand(req); err != nil {
		return err
	}
	if err := protorange.Range(req.ProtoReflect(), refuseUnknown); err != nil {
		return err
	}
	err := g.validator.Validate(req)
	if broken, ok := errors.AsType[*protovalidate.ValidationError](err); ok {
		v := broken.Violations[0].Proto
		return apierr.Invalid.New("%s", strings.TrimPrefix(protovalidate.FieldPathString(v.GetField())+": "+v.GetMessage(), ": "))
	}
	return err
}

// command is a request that starts one. Its two lists are the only ones that calls into a sandbox have.
type command interface {
	GetArgv() []string
	GetEnv() map[string]string
}

// checkCommand refuses lists that could never be run, before a guest spends seconds on decoding them.
func checkCommand(req proto.Message) error {
	c, ok := req.(command)
	if !ok {
		return nil
	}
	if n := len(c.GetArgv()); n > limits.Arguments {
		return apierr.TooLarge.New(
			"argv: a command has at most %d arguments, not %d; pass them in a file", limits.Arguments, n)
	}
	if _, err := rawtext.DecodeEnv(c.GetEnv()); err != nil {
		return apierr.Invalid.New("env: %v", err)
	}
	return nil
}

func refuseUnknown(path protopath.Values) error {
	if m, ok := path.Index(-1).Value.Interface().(protoreflect.Message); ok && len(m.GetUnknown()) > 0 {
		return apierr.Invalid.New("%s has a field that this server does not know; upgrade the server, or leave the field unset", m.Descriptor().Name())
	}
	return nil
}
