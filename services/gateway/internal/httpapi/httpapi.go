// Package httpapi translates HTTP into calls of the gRPC API. JSON routes are
// generated; those that stream are written here.
package httpapi

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/gateway/internal/body"
	rest "github.com/airlock/airlock/services/gateway/internal/rest"
)

var toJSON = protojson.MarshalOptions{UseProtoNames: true, EmitUnpopulated: true}

// passedOn are the headers that become metadata, beside the key.
var passedOn = []string{rpcmeta.IdempotencyKey, rpcmeta.CommitFirst, telemetry.Header}

type api struct {
	processes airlockv1.ProcessServiceClient
	files     airlockv1.FileServiceClient
	builds    airlockv1.BuildServiceClient
}

// Admit checks a request's key, and says who pays for what the request holds.
type Admit func(*http.Request) (budget.Account, error)

// New returns the handler. Only /healthz answers a request that admit refuses.
func New(ctx context.Context, conn *grpc.ClientConn, admit Admit) (http.Handler, error) {
	a := &api{processes: airlockv1.NewProcessServiceClient(conn), files: airlockv1.NewFileServiceClient(conn), builds: airlockv1.NewBuildServiceClient(conn)}
	generated := runtime.NewServeMux(
		runtime.WithMarshalerOption(runtime.MIMEWildcard, marshaler{&runtime.JSONPb{MarshalOptions: toJSON}}),
		runtime.WithErrorHandler(func(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, err error) {
			writeError(w, err)
		}),
		runtime.WithRoutingErrorHandler(refuseRoute),
		runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) { return name, slices.Contains(passedOn, strings.ToLower(name)) }),
		runtime.WithOutgoingHeaderMatcher(func(string) (string, bool) { return "", false }),
		runtime.SetQueryParameterParser(strictQuery{}),
		// Or a POST without a JSON content type, as curl sends, could count as a GET.
		runtime.WithDisablePathLengthFallback(),
	)
	if err := errors.Join(
		rest.RegisterSandboxServiceHandler(ctx, generated, conn),
		rest.RegisterSnapshotServiceHandler(ctx, generated, conn),
		rest.RegisterVolumeServiceHandler(ctx, generated, conn),
		rest.RegisterProcessServiceHandler(ctx, generated, conn),
		rest.RegisterFileServiceHandler(ctx, generated, conn),
		rest.RegisterEgressServiceHandler(ctx, generated, conn),
		rest.RegisterProfileServiceHandler(ctx, generated, conn),
		rest.RegisterApprovalServiceHandler(ctx, generated, conn),
		rest.RegisterWebhookServiceHandler(ctx, generated, conn),
		rest.RegisterSecretServiceHandler(ctx, generated, conn),
		rest.RegisterRotationServiceHandler(ctx, generated, conn),
		rest.RegisterPoolServiceHandler(ctx, generated, conn),
		rest.RegisterUsageServiceHandler(ctx, generated, conn),
		rest.RegisterTokenServiceHandler(ctx, generated, conn),
		rest.RegisterAuditServiceHandler(ctx, generated, conn),
		rest.RegisterWorkerServiceHandler(ctx, generated, conn),
		rest.RegisterTenantServiceHandler(ctx, generated, conn),
		rest.RegisterTemplateServiceHandler(ctx, generated, conn),
		rest.RegisterBuildServiceHandler(ctx, generated, conn),
		rest.RegisterKeyServiceHandler(ctx, generated, conn),
		rest.RegisterServerServiceHandler(ctx, generated, conn),
	); err != nil {
		return nil, err
	}

	mux := http.NewServeMux()
	mux.Handle("/", handlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if err := bufferJSON(w, r); err != nil {
			return err
		}
		generated.ServeHTTP(w, r)
		return nil
	}))
	for pattern, handler := range a.streams() {
		mux.Handle(pattern, handler)
	}

	return handlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		w.Header().Set("X-Content-Type-Options", "nosniff")
		if r.URL.Path == "/healthz" {
			w.Header().Set("Content-Type", "application/json")
			_, _ = io.WriteString(w, `{"status":"SERVING"}`+"\n")
			return nil
		}
		takeKeyFromProtocols(r)
		// A malformed one is dropped, as its standard asks.
		r.Header.Set(telemetry.Header, telemetry.Parent(telemetry.Continue(r.Context(), r.Header.Get(telemetry.Header))))
		account, err := admit(r)
		if err != nil {
			return err
		}
		if !utf8.ValidString(r.URL.Path) {
			return apierr.Invalid.New("the URL's path %q is not UTF-8", r.URL.Path)
		}
		ctx, release := body.WithAccount(r.Context(), account)
		defer release()
		mux.ServeHTTP(w, r.WithContext(ctx))
		return nil
	}), nil
}

// handlerFunc may return an error only before it has begun its answer.
type handlerFunc func(http.ResponseWriter, *http.Request) error

func (f handlerFunc) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := f(w, r); err != nil {
		writeError(w, err)
	}
}

func refuseRoute(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, r *http.Request, status int) {
	if status == http.StatusMethodNotAllowed {
		writeError(w, apierr.WrongMethod.New("%q does not take %s; docs/api.md lists the routes", r.URL.Path, r.Method))
		return
	}
	writeError(w, apierr.NoRoute.New("there is no route %q; docs/api.md lists them", r.URL.Path))
}

// outgoing is the context for the gRPC call that a request stands for.
func outgoing(r *http.Request) context.Context {
	md := metadata.Pairs("authorization", r.Header.Get("Authorization"))
	for _, name := range passedOn {
		if value := r.Header.Get(name); value != "" {
			md.Set(name, value)
		}
	}
	return metadata.NewOutgoingContext(r.Context(), md)
}

type connKey struct{}

// ConnOf is the connection of the request that ctx belongs to, or nil.
func ConnOf(ctx context.Context) net.Conn {
	conn, _ := ctx.Value(connKey{}).(net.Conn)
	return conn
}

// Serve runs handler until ctx ends.
func Serve(ctx context.Context, handler http.Handler, listener net.Listener) error {
	server := &http.Server{ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: limits.HeaderBytes}
	// net/http cannot see the TLS that the gateway has opened.
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, connKey{}, conn)
	}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if conn, ok := r.Context().Value(connKey{}).(interface{ TLS() *tls.ConnectionState }); ok {
			r.TLS = conn.TLS()
		}
		handler.ServeHTTP(w, r)
	})
	served := make(chan error, 1)
	go func() { served <- server.Serve(listener) }()
	select {
	case err := <-served:
		if ctx.Err() == nil {
			return err
		}
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), daemon.Grace)
	defer cancel()
	_ = server.Shutdown(grace)
	_ = server.Close()
	return nil
}
