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
	"unicode/utf8"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"github.com/grpc-ecosystem/grpc-gateway/v2/utilities"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/gateway/internal/body"
	"github.com/airlock/airlock/services/gateway/internal/jsonerr"
)

// readJSON returns a request's body if it is one JSON value, or empty.
func readJSON(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	if r.URL.RawQuery != "" && (r.Method == http.MethodPost || r.Method == http.MethodPut) {
		return nil, apierr.Invalid.New("this route takes its fields as a JSON body, not in the query")
	}
	data, err := body.ReadJSON(w, r)
	if err != nil || data == nil {
		return nil, err
	}
	if broken, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(json.RawMessage))); ok {
		return nil, apierr.Invalid.New("the body is not valid JSON: %v, at byte %d", broken, broken.Offset)
	}
	return data, nil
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
		err = jsonerr.Proto(protojson.UnmarshalOptions{}, into.ProtoReflect().Descriptor(), body, err)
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
