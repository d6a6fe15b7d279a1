package gateway

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/apikey"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

// guard stands before every call. Health aside, it reads no message of a stranger's.
func (g *gateway) guard(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if strings.HasPrefix(info.FullMethod, "/"+string(healthService.FullName())+"/") {
		return g.guardHealth(func() error { return handler(server, stream) })
	}
	ctx := stream.Context()
	caller, err := g.admit(ctx, rpcmeta.Get(ctx, "authorization"), rpcmeta.Get(ctx, rpcmeta.IdempotencyKey))
	if err != nil {
		return err
	}
	end, err := g.shares.admit(ctx, caller)
	if err != nil {
		return err
	}
	defer end()
	ctx, cut := context.WithCancelCause(context.WithValue(ctx, callerKey{}, caller))
	defer cut(nil)
	defer context.AfterFunc(caller.key.life, func() { cut(errKeyEnded) })()
	return publicError(ctx, info.FullMethod, handler(server, rpcmeta.StreamWith(ctx, stream)))
}

var errKeyEnded = apierr.Partly(apierr.Unauthenticated.New("the key was revoked, or expired, during the call"))

// admitHTTP keeps strangers from learning even which routes and bodies are valid. It returns the
// caller's account, and leaves in the request a header that gRPC can carry.
func (g *gateway) admitHTTP(r *http.Request) (budget.Account, error) {
	c, err := g.admit(r.Context(), r.Header.Get("Authorization"), r.Header.Get(rpcmeta.IdempotencyKey))
	if err != nil {
		return budget.Account{}, err
	}
	r.Header.Set("Authorization", "Bearer "+c.secret)
	return g.accountOf(c, c.SandboxId), nil
}

func (g *gateway) admit(ctx context.Context, authorization, idempotencyKey string) (*caller, error) {
	scheme, key, _ := strings.Cut(authorization, " ")
	key, err := apikey.Clean(key)
	if err != nil {
		return nil, err
	}
	if key == "" || !strings.EqualFold(scheme, "Bearer") {
		return nil, apierr.Unauthenticated.New("send an API key as `Authorization: Bearer KEY`; on the stack's machine, `airlock env` prints one")
	}
	caller, err := g.keys.check(ctx, key)
	if err != nil {
		return nil, err
	}
	if len(idempotencyKey) > limits.IdempotencyKeyBytes || strings.ContainsFunc(idempotencyKey, func(r rune) bool { return r < ' ' || r > '~' }) {
		return nil, apierr.Invalid.New("an idempotency key is at most %d characters of printable ASCII", limits.IdempotencyKeyBytes)
	}
	return caller, nil
}

type handler = func(context.Context, *relay.Call) error

// publicError lets through only what was written for callers.
func publicError(ctx context.Context, method string, err error) error {
	if _, public := apierr.KindOf(err); err == nil || public {
		return err
	}
	if cause := context.Cause(ctx); errors.Is(cause, errKeyEnded) {
		return cause
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return status.FromContextError(ctx.Err()).Err()
	}
	if ctx.Err() != nil || status.Code(err) == codes.DeadlineExceeded {
		return apierr.DeadlineExceeded.New("the call's deadline passed; what it began goes on, and the same idempotency key rejoins it")
	}
	slog.WarnContext(ctx, "a call broke off", "method", method, "error", err)
	if _, notSent := errors.AsType[*relay.NotSentError](err); notSent {
		return apierr.Unavailable.New("a service behind the gateway is not running; try again")
	}
	return apierr.Interrupted.New("the call broke off, and may or may not have had its effect; try again with the same idempotency key")
}
