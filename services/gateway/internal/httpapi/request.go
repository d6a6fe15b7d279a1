package httpapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"github.com/grpc-ecosystem/grpc-gateway/v2/utilities"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rawtext"
)

// bodyDeadline is how long a JSON body may take to arrive.
const bodyDeadline = time.Minute

// readJSON returns a request's body if it is one JSON value, or empty.
func readJSON(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if r.URL.RawQuery != "" && (r.Method == http.MethodPost || r.Method == http.MethodPut) {
		return nil, apierr.Invalid.New("this route takes its fields as a JSON body, not in the query")
	}
	if r.ContentLength == 0 {
		return nil, nil
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(bodyDeadline))
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limits.RequestBytes))
	_ = control.SetReadDeadline(time.Time{})
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, apierr.TooLarge.New("a JSON body is at most %d bytes; send large data as a file or as streamed input", limits.RequestBytes)
	}
	if err != nil {
		return nil, apierr.Invalid.New("the body did not arrive whole: %v", err)
	}
	// Windows tools start UTF-8 with a byte order mark.
	if body = bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\uFEFF"))); len(body) == 0 {
		return nil, nil
	}
	if broken, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(body, new(json.RawMessage))); ok {
		return nil, apierr.Invalid.New("the body is not valid JSON: %v, at byte %d", broken, broken.Offset)
	}
	return body, nil
}

// bufferJSON checks a body before the generated code sees it, which would accept
// any size and ignore what follows the first value.
func bufferJSON(w http.ResponseWriter, r *http.Request) error {
	body, err := readJSON(w, r)
	r.Body = io.NopCloser(bytes.NewReader(body))
	r.Header.Del("Content-Type") // Whatever it says, the body is not a form.
	return err
}

func parseBody(w http.ResponseWriter, r *http.Request, into proto.Message) error {
	body, err := readJSON(w, r)
	if err != nil || body == nil {
		return err
	}
	if err := protojson.Unmarshal(body, into); err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	return nil
}

func parseQuery(r *http.Request, into proto.Message) error {
	values, err := url.ParseQuery(r.URL.RawQuery)
	if err == nil {
		err = strictQuery{}.Parse(into, values, utilities.NewDoubleArray(nil))
	}
	if err != nil {
		return status.Error(codes.InvalidArgument, err.Error())
	}
	return nil
}

// strictQuery refuses unknown parameters, where the default parser drops them.
// It takes enums in any case, and bytes that are not UTF-8 as they are.
type strictQuery struct{}

func (strictQuery) Parse(msg proto.Message, values url.Values, bound *utilities.DoubleArray) error {
	fields := msg.ProtoReflect().Descriptor().Fields()
	for name, texts := range values {
		top, _, _ := strings.Cut(strings.Replace(name, "[", ".", 1), ".")
		field := fields.ByName(protoreflect.Name(top))
		if field == nil {
			field = fields.ByJSONName(top)
		}
		if field == nil || !utf8.ValidString(name) {
			return errors.New("unknown query parameter " + strconv.Quote(name))
		}
		for i, text := range texts {
			if texts[i] = rawtext.Encode(text); field.Enum() != nil {
				texts[i] = strings.ToUpper(text)
			}
		}
	}
	return new(runtime.DefaultQueryParser).Parse(msg, values, bound)
}
