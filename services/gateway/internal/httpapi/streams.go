package httpapi

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/services/gateway/internal/body"
)

// StreamRoutes lists the routes that no .proto file has.
func StreamRoutes() []string { return slices.Sorted(maps.Keys(new(api).streams())) }

// streams are the routes whose bodies are not one JSON value.
func (a *api) streams() map[string]handlerFunc {
	return map[string]handlerFunc{
		"POST /v1/sandboxes/{sandbox}/exec/stream":                 a.streamExec,
		"GET /v1/sandboxes/{sandbox}/processes/{process}/output":   a.attach,
		"POST /v1/sandboxes/{sandbox}/processes/{process}/stdin":   a.sendInput,
		"GET /v1/sandboxes/{sandbox}/processes/{process}/terminal": a.attachTerminal,
		"GET /v1/sandboxes/{sandbox}/terminal":                     a.openTerminal,
		"GET /v1/sandboxes/{sandbox}/files":                        a.readFile,
		"PUT /v1/sandboxes/{sandbox}/files":                        a.writeFile,
		"GET /v1/sandboxes/{sandbox}/files/archive":                a.readArchive,
		"PUT /v1/sandboxes/{sandbox}/files/archive":                a.writeArchive,
		"GET /v1/sandboxes/{sandbox}/files/watch":                  a.watchFiles,
		"PUT /v1/uploads/{sha256}":                                 a.writeUpload,
	}
}

// maxUploadBytes is the scheduler's limit, whose refusal would wait for the body.
const maxUploadBytes = 32 << 30

func (a *api) writeUpload(w http.ResponseWriter, r *http.Request) error {
	if r.ContentLength < 0 {
		return apierr.Invalid.New("an upload needs a Content-Length; with curl, use -T FILE")
	}
	if err := body.CheckLength(r, "an upload", maxUploadBytes); err != nil {
		return err
	}
	stream, err := a.builds.WriteUpload(outgoing(r))
	if err != nil {
		return err
	}
	head := &airlockv1.WriteUploadRequest{Sha256: r.PathValue("sha256"), SizeBytes: r.ContentLength}
	return upload(w, r, stream, head, func(data []byte) *airlockv1.WriteUploadRequest { return &airlockv1.WriteUploadRequest{Data: data} }, nil)
}

// upload streams a request's body, and answers with the call's result as JSON.
// A body that breaks off leaves the call unfinished, to end with the request.
func upload[Req, Resp any](w http.ResponseWriter, r *http.Request, stream grpc.ClientStreamingClient[Req, Resp], first *Req, wrap func([]byte) *Req, last *Req) error {
	if encoding := r.Header.Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		return apierr.Invalid.New("Content-Encoding %q is not read; send the bytes as they are", encoding)
	}
	if strings.HasPrefix(r.Header.Get("Content-Type"), "multipart/form-data") {
		return apierr.Invalid.New("send the bytes themselves as the body, not a form; with curl, use -T FILE")
	}
	resp, err := chunks.Upload(stream, first, r.Body, wrap, last)
	if _, fromServer := status.FromError(err); !fromServer {
		return apierr.Interrupted.New("the body did not arrive whole: %v", err)
	}
	if err != nil {
		return err
	}
	data, err := toJSON.Marshal(any(resp).(proto.Message))
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(data)
	return nil
}
