// Package e2b lets E2B's SDKs use Airlock. It turns their requests into calls of the
// gRPC API, with the caller's own key, and keeps E2B's meanings and defaults.
package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/apikey"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/ports"
	"github.com/airlock/airlock/services/gateway/internal/body"
	"github.com/airlock/airlock/services/gateway/internal/preview"
)

const (
	sandboxHeader = "E2b-Sandbox-Id"
	portHeader    = "E2b-Sandbox-Port"
	keyHeader     = "X-Api-Key"
	// volumeFilesRoot starts the routes that take a volume's token, as a bearer's.
	volumeFilesRoot = "volumecontent"
	// envdPort is where the SDKs expect commands and files to be served.
	envdPort = 49983
)

// Admit checks a key, and says whose it is and, if it is a token, for which sandbox.
type Admit func(ctx context.Context, key string) (tenant, sandbox string, err error)

// Edge serves the SDKs.
type Edge struct {
	life       context.Context
	api        *client.Client
	previews   *preview.Proxy
	domain     string
	admit      Admit
	rest, envd *http.ServeMux
	signers    signers
	watchers   watchers
	directory  fleetv1.DirectoryServiceClient
	// A signature waits among searches to be tried against signers, and then among questions for the directory.
	// One whose sandbox is named waits only among lookups.
	searches, questions, lookups searches
	// buffers is the gateway's budget for memory, and spool ours for uploads on disk.
	buffers, spool *budget.Budget
}

// New makes an edge that lasts as long as life.
func New(
	life context.Context, previews *preview.Proxy, directory fleetv1.DirectoryServiceClient, domain string,
	buffers *budget.Budget, admit Admit,
) *Edge {
	e := &Edge{life: life, api: previews.API, previews: previews, domain: domain, admit: admit, rest: http.NewServeMux()}
	e.directory = directory
	e.buffers, e.spool = buffers, newSpool()
	e.envd = e.envdRoutes()
	for pattern, handle := range map[string]route{
		"POST /sandboxes": e.create, "POST /v2/sandboxes": e.create, "GET /v2/sandboxes": e.list,
		"GET /sandboxes/{id}": e.get, "DELETE /sandboxes/{id}": e.kill, "GET /sandboxes/{id}/metrics": e.metrics,
		"POST /sandboxes/{id}/timeout": e.setTimeout, "POST /sandboxes/{id}/pause": e.pause, "POST /sandboxes/{id}/fork": e.fork,
		"POST /sandboxes/{id}/connect": e.connect, "POST /v2/sandboxes/{id}/connect": e.connect, "PUT /sandboxes/{id}/network": e.setNetwork,
		"POST /sandboxes/{id}/snapshots": e.snapshot, "GET /snapshots": e.listSnapshots, "DELETE /templates/{id}": e.deleteTemplate,
		"POST /v3/templates": e.planBuild, "POST /v2/templates/{id}/builds/{build}": e.startBuild, "GET /templates/{id}/builds/{build}/status": e.buildStatus,
		"GET /templates/{id}/files/{hash}": e.findUpload, "PUT /templates/{id}/files/{hash}": e.upload,
		"POST /templates/tags": e.addTags, "DELETE /templates/tags": e.removeTags, "GET /templates/{id}/{part}": e.templatePart,
		"POST /secrets":                   e.createSecret,
		"GET /secrets":                    e.listSecrets,
		"GET /secrets/{id}":               e.getSecret,
		"POST /secrets/{id}":              e.updateSecret,
		"DELETE /secrets/{id}":            e.deleteSecret,
		"POST /volumes":                   e.createVolume,
		"GET /volumes":                    e.listVolumes,
		"GET /volumes/{id}":               e.getVolume,
		"DELETE /volumes/{id}":            e.deleteVolume,
		"GET /volumecontent/{id}/path":    onVolume(e.statInVolume),
		"PATCH /volumecontent/{id}/path":  onVolume(e.updateInVolume),
		"DELETE /volumecontent/{id}/path": onVolume(e.removeInVolume),
		"GET /volumecontent/{id}/dir":     onVolume(e.listInVolume),
		"POST /volumecontent/{id}/dir":    onVolume(e.makeInVolume),
		"GET /volumecontent/{id}/file":    onVolume(e.readInVolume),
		"PUT /volumecontent/{id}/file":    onVolume(e.writeInVolume),
		"/":                               unknownRoute,
	} {
		e.rest.Handle(pattern, handle)
	}
	return e
}

var roots = []string{"sandboxes", "snapshots", "templates", "default-templates", "v2", "v3", "volumes", "secrets", "unstable", "files"}

// Claims reports whether a request is an SDK's.
func Claims(r *http.Request) bool {
	root, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/")
	if r.Header.Get(sandboxHeader) != "" || hasOnlyToken(r) {
		return root != "console" && root != ""
	}
	// A caller of the native API who mistypes a path gets that API's error.
	native := r.Header.Get(keyHeader) == "" && strings.HasPrefix(r.Header.Get("Authorization"), "Bearer ")
	return root == volumeFilesRoot || !native && slices.Contains(roots, root)
}

func (e *Edge) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	preview.MakeInert(w.Header())
	if hasOnlyToken(r) {
		e.serveByToken(w, r)
		return
	}
	if sandbox := r.Header.Get(sandboxHeader); sandbox != "" && !isOldConnect(r) || r.URL.Path == "/files" {
		if port, err := ports.Parse(cmp.Or(r.Header.Get(portHeader), "49983")); err != nil || sandbox == "" && port != envdPort {
			writeError(w, apierr.Invalid.New("%s: want a sandbox's port", portHeader))
		} else {
			e.ServePort(w, r, sandbox, port, false)
		}
		return
	}
	key, err := readKey(r)
	if err != nil {
		writeError(w, err)
		return
	}
	tenant, sandbox, err := e.admit(r.Context(), key)
	if err != nil {
		writeError(w, err)
		return
	}
	ctx, release := body.WithAccount(withKey(r.Context(), key), e.buffers.Account(tenant, sandbox))
	defer release()
	e.rest.ServeHTTP(w, r.WithContext(context.WithValue(ctx, visitKey{}, visit{tenant: tenant})))
}

// ServePort serves a request for one of a sandbox's ports, as in preview.Proxy.
func (e *Edge) ServePort(w http.ResponseWriter, r *http.Request, sandbox string, port int32, ownHost bool) {
	if port == envdPort {
		e.serveEnvd(w, r, sandbox)
	} else {
		e.previews.Serve(w, r, sandbox, port, ownHost)
	}
}

// keyOf is the key of a request that has been admitted.
func keyOf(r *http.Request) string {
	key, _ := readKey(r)
	return key
}

// readKey also takes a key with E2B's prefix in place of ours, which some SDKs insist on.
func readKey(r *http.Request) (string, error) {
	given := r.Header.Get(keyHeader)
	if strings.HasPrefix(r.URL.Path, "/"+volumeFilesRoot+"/") {
		given = strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	}
	key, err := apikey.Clean(given)
	if err != nil {
		return "", err
	}
	if key == "" {
		return "", apierr.Unauthenticated.New(
			`send an API key as X-API-KEY; on the stack's machine, eval "$(airlock env)" sets E2B_API_KEY`)
	}
	if rest, ok := strings.CutPrefix(key, "e2b_"); ok {
		return "airlock_" + rest, nil
	}
	return key, nil
}

func withKey(ctx context.Context, key string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+key)
}

// object is JSON on its way out.
type object = map[string]any

// route gives a status and a body, which may be nil.
type route func(http.ResponseWriter, *http.Request) (int, any, error)

func (f route) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if status, body, err := f(w, r); err != nil {
		writeError(w, err)
	} else if status != 0 {
		writeJSON(w, status, body)
	}
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	if body == nil {
		w.WriteHeader(status)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

func statusOf(err error) int {
	kind, known := apierr.KindOf(err)
	if !known {
		return http.StatusInternalServerError
	}
	return kind.HTTP
}

func writeError(w http.ResponseWriter, err error) {
	if !apierr.Refused(err) {
		w.Header().Set("Should-Retry", "false")
	}
	writeJSON(w, statusOf(err), object{"code": statusOf(err), "message": apierr.Message(err)})
}

func unsupported(what string) error {
	return apierr.Invalid.New("Airlock does not support %s; docs/e2b.md lists the differences", what)
}

func unknownRoute(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	// Not 404, which the SDKs would take for a missing sandbox.
	return 0, nil, unsupported(r.Method + " " + r.URL.Path)
}
