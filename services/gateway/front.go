package gateway

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/docs"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/ports"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/version"
	"github.com/airlock/airlock/services/gateway/internal/console"
	"github.com/airlock/airlock/services/gateway/internal/e2b"
	"github.com/airlock/airlock/services/gateway/internal/httpapi"
	"github.com/airlock/airlock/services/gateway/internal/preview"
)

var domainForm = regexp.MustCompile(`^[a-z0-9-]+(\.[a-z0-9-]+)*(:[0-9]{1,5})?$`)

func previewDomainFromEnv() (string, error) {
	domain := strings.ToLower(cmp.Or(os.Getenv("AIRLOCK_PREVIEW_DOMAIN"), "localhost"))
	if !domainForm.MatchString(domain) {
		return "", fmt.Errorf("AIRLOCK_PREVIEW_DOMAIN=%s: want a name such as preview.example.com, with a port if it is not the API's", domain)
	}
	return domain, nil
}

// front sorts HTTP requests among the edges, which all call the gRPC API through self.
func (g *gateway) front(ctx context.Context, self *grpc.ClientConn) (http.Handler, error) {
	native, err := httpapi.New(ctx, self, g.admitHTTP)
	previews := &preview.Proxy{API: client.Over(self), PublicKey: publicKey}
	sdk := e2b.New(ctx, previews, g.keys.directory, g.previewDomain, g.buffers,
		func(ctx context.Context, key string) (string, string, error) {
			c, err := g.admit(ctx, "Bearer "+key, "")
			if err != nil {
				return "", "", err
			}
			return c.Tenant, c.SandboxId, nil
		})
	ownDomain, _, _ := strings.Cut(g.previewDomain, ":")
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		reads := r.Method == http.MethodGet || r.Method == http.MethodHead
		// On a host of this form a guest's pages run, so nothing of ours may be served there.
		switch sandbox, port, domain, isPreview := ports.ParseHost(r.Host); {
		case isPreview && domain != ownDomain:
			http.Error(w, "Previews are under "+ownDomain+"; the operator can change that with AIRLOCK_PREVIEW_DOMAIN.", http.StatusMisdirectedRequest)
		case isPreview:
			sdk.ServePort(w, r, sandbox, port, true)
		case e2b.Claims(r):
			sdk.ServeHTTP(w, r)
		case reads && r.URL.Path == "/openapi.json":
			w.Header().Set("Content-Type", "application/json")
			_, _ = w.Write(docs.OpenAPI)
		case reads && console.Claims(r):
			console.Serve(w, r)
		default:
			native.ServeHTTP(w, r)
		}
	}), err
}

func (g *gateway) describe(ctx context.Context, call *relay.Call) error {
	c := callerOf(ctx)
	return call.Reply(&airlockv1.Server{Version: version.String(), PreviewDomain: g.previewDomain, Tenant: c.Tenant, Operator: c.Operator})
}
