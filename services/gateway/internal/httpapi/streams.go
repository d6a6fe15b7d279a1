package httpapi

import (
	"net/http"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/rawtext"
)

// addStreams adds the routes whose bodies are not one JSON value.
func (a *api) addStreams(mux *http.ServeMux) {
	for pattern, handler := range map[string]handlerFunc{
		"POST /v1/sandboxes/{sandbox}/exec/stream":               a.streamExec,
		"GET /v1/sandboxes/{sandbox}/processes/{process}/output": a.attach,
		"POST /v1/sandboxes/{sandbox}/processes/{process}/stdin": a.sendInput,
	} {
		mux.Handle(pattern, handler)
	}
}

func pathValue(r *http.Request, name string) string { return rawtext.Encode(r.PathValue(name)) }

func writeJSON(w http.ResponseWriter, answer proto.Message) error {
	data, err := toJSON.Marshal(answer)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(data)
	return nil
}

// upload passes a request's body to send, piece by piece.
func upload(r *http.Request, send func([]byte) error) error {
	if err := chunks.Send(r.Body, send); err != nil {
		return apierr.Interrupted.New("the body did not arrive whole: %v", err)
	}
	return nil
}
