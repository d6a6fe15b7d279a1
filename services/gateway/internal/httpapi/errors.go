package httpapi

import (
	"net/http"
	"regexp"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/apierr"
)

// protoPrefix is noise in protojson's messages. Its space varies on purpose.
var protoPrefix = regexp.MustCompile(`proto:[ \x{a0}]+`)

// classify gives a kind to the errors that arise in translation.
func classify(err error) (apierr.Kind, error) {
	kind, ok := apierr.KindOf(err)
	if ok {
		return kind, err
	}
	message := protoPrefix.ReplaceAllString(apierr.Message(err), "")
	switch status.Code(err) {
	case codes.InvalidArgument:
		kind, message = apierr.Invalid, "the request does not fit the route: "+message
	case codes.ResourceExhausted:
		kind = apierr.TooLarge
	case codes.DeadlineExceeded:
		kind = apierr.DeadlineExceeded
	default:
		kind, message = apierr.Interrupted, "the call broke off: "+message
	}
	return kind, kind.New("%s", message)
}

// errorJSON is google.rpc.Status, as in Google's APIs.
func errorJSON(err error) []byte {
	_, err = classify(err)
	data, _ := toJSON.Marshal(status.Convert(err).Proto()) // Its text is valid and its detail is known.
	return data
}

func writeError(w http.ResponseWriter, err error) {
	kind, err := classify(err)
	w.Header().Set("Content-Type", "application/json")
	switch kind.HTTP {
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	}
	w.WriteHeader(kind.HTTP)
	_, _ = w.Write(append(errorJSON(err), '\n'))
}
