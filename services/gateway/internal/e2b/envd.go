package e2b

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/apikey"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/gateway/internal/body"
	"github.com/airlock/airlock/services/gateway/internal/preview"
)

const (
	defaultKeepalive = 90
	// maxMessageBytes leaves room for base64.
	maxMessageBytes = 4 * limits.RequestBytes
)

// visit is whom and what a request to a sandbox is for.
type visit struct {
	tenant, sandbox, user, token string
	keepalive                    time.Duration
}

var accessForm = regexp.MustCompile(`^airlock_(port_)?[0-9a-f]{48}(\.user)?$`)

type visitKey struct{}

func visitOf(ctx context.Context) visit { return ctx.Value(visitKey{}).(visit) }

func (e *Edge) envdRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	const processes, files = "/process.Process/", "/filesystem.Filesystem/"
	streaming(mux, processes+"Start", e.start)
	streaming(mux, processes+"Connect", e.attach)
	unary(mux, processes+"List", e.listProcesses)
	unary(mux, processes+"SendInput", e.sendInput)
	unary(mux, processes+"CloseStdin", e.closeInput)
	unary(mux, processes+"Update", e.resize)
	unary(mux, processes+"SendSignal", e.signal)
	mux.Handle(processes+"StreamInput", connect.NewClientStreamHandler(processes+"StreamInput", e.streamInput, options))
	unary(mux, files+"Stat", e.stat)
	unary(mux, files+"MakeDir", e.makeFolder)
	unary(mux, files+"Move", e.move)
	unary(mux, files+"ListDir", e.listFolder)
	unary(mux, files+"Remove", e.remove)
	streaming(mux, files+"WatchDir", e.watch)
	unary(mux, files+"CreateWatcher", e.createWatcher)
	unary(mux, files+"GetWatcherEvents", e.pollWatcher)
	unary(mux, files+"RemoveWatcher", e.removeWatcher)
	mux.Handle("GET /health", plain(e.health))
	mux.Handle("GET /files", plain(e.download))
	mux.Handle("POST /files", plain(e.writeFiles))
	mux.Handle("/", route(unknownRoute))
	return mux
}

func (e *Edge) serveEnvd(w http.ResponseWriter, r *http.Request, sandbox string) {
	access, err := apikey.Clean(r.Header.Get("X-Access-Token"))
	if r.URL.Path == "/files" && r.URL.Query().Has("signature") {
		sandbox, access, err = e.findSigner(r, sandbox)
	}
	token, defaultUser, _ := strings.Cut(access, ".")
	if err == nil && !accessForm.MatchString(access) {
		err = apierr.Unauthenticated.New("send the sandbox's token as X-Access-Token, or sign the URL")
	}
	var tenant, own string
	if err == nil {
		if tenant, own, err = e.admit(r.Context(), token); err == nil && own == sandbox {
			e.signers.add(tenant, own, access)
		}
	}
	if err != nil {
		writeError(w, err)
		return
	}
	user, _, _ := r.BasicAuth()
	interval, _ := strconv.Atoi(r.Header.Get("Keepalive-Ping-Interval"))
	v := visit{
		sandbox: rawtext.Encode(sandbox), user: rawtext.Encode(cmp.Or(r.URL.Query().Get("username"), user, defaultUser)), token: token, tenant: tenant,
		keepalive: time.Duration(min(cmp.Or(max(0, interval), defaultKeepalive), defaultKeepalive)) * time.Second,
	}
	ctx, release := body.WithAccount(withKey(r.Context(), token), e.buffers.Account(tenant, sandbox))
	defer release()
	e.envd.ServeHTTP(w, r.WithContext(context.WithValue(ctx, visitKey{}, v)))
}

// oneMessage is for a call whose whole body Connect reads into memory.
func oneMessage(next http.Handler) http.Handler {
	const envelopeBytes = 5
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := body.CheckLength(r, "a message", maxMessageBytes+envelopeBytes); err != nil {
			_ = connect.NewErrorWriter(options).Write(w, r, connectError(r.Context(), err))
			return
		}
		r.Body = body.Held(r)
		next.ServeHTTP(w, r)
	})
}

// The SDKs' streams take no compression.
var options = connect.WithHandlerOptions(
	connect.WithReadMaxBytes(maxMessageBytes),
	connect.WithCompressMinBytes(math.MaxInt),
	connect.WithCodec(jsonCodec("json")),
	connect.WithCodec(jsonCodec("json; charset=utf-8")),
)

func unary[Req, Resp any](mux *http.ServeMux, procedure string, call func(context.Context, visit, *Req) (*Resp, error)) {
	handler := connect.NewUnaryHandlerSimple(procedure, func(ctx context.Context, req *Req) (*Resp, error) {
		resp, err := call(ctx, visitOf(ctx), req)
		return resp, connectError(ctx, err)
	}, options)
	mux.Handle(procedure, oneMessage(handler))
}

func streaming[Req, Resp any](mux *http.ServeMux, procedure string, call func(context.Context, visit, *Req, func(*Resp) error) error) {
	handler := connect.NewServerStreamHandlerSimple(procedure, func(ctx context.Context, req *Req, stream *connect.ServerStream[Resp]) error {
		return connectError(ctx, call(ctx, visitOf(ctx), req, stream.Send))
	}, options)
	mux.Handle(procedure, oneMessage(handler))
}

// unknownUser is a failure to authenticate, to E2B.
func unknownUser(err error) bool {
	return apierr.Invalid.Has(err) && strings.HasPrefix(apierr.Message(err), "the sandbox has no user")
}

func connectError(ctx context.Context, err error) error {
	kind, known := apierr.KindOf(err)
	code, message := connect.Code(kind.Code), apierr.Message(err)
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case preview.IsGone(err):
		code, message = connect.CodeUnavailable, preview.Gone+". The sandbox was killed or reached its end of life: "+message
	case unknownUser(err):
		code = connect.CodeUnauthenticated
	case kind == apierr.DeadlineExceeded:
	case !known, kind == apierr.DiskFull:
		code = connect.CodeInternal
	}
	return connect.NewError(code, errors.New(message))
}

// plain is for the routes that are not Connect's.
func plain(f route) route {
	return func(w http.ResponseWriter, r *http.Request) (int, any, error) {
		status, body, err := f(w, r)
		switch {
		case preview.IsGone(err):
			w.Header().Set("Should-Retry", "false")
			return http.StatusBadGateway, object{"code": http.StatusBadGateway, "message": preview.Gone, "sandboxId": visitOf(r.Context()).sandbox}, nil
		case unknownUser(err):
			err = apierr.Unauthenticated.New("%s", apierr.Message(err))
		}
		return status, body, err
	}
}

func (e *Edge) health(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	_, err := e.api.StatFile(r.Context(), &airlockv1.StatFileRequest{SandboxId: visitOf(r.Context()).sandbox, Path: "/", User: "0"})
	return http.StatusNoContent, nil, err
}

// pump hands on what next gives, and calls idle whenever it has been silent for an interval.
func pump[T any](ctx context.Context, interval time.Duration, next func() (T, error), handle func(T) error, idle func() error) error {
	type result struct {
		item T
		err  error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan result)
	receive := func() (item T, err error) {
		defer daemon.Recover(ctx, "read a stream for E2B", &err)
		return next()
	}
	go func() {
		for r := (result{}); r.err == nil; {
			r.item, r.err = receive()
			select {
			case results <- r:
			case <-ctx.Done():
				return
			}
		}
	}()
	for {
		var err error
		select {
		case r := <-results:
			if err = r.err; err == nil {
				err = handle(r.item)
			}
		case <-time.After(interval):
			err = idle()
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err != nil {
			return err
		}
	}
}
