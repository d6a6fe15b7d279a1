package httpapi

import (
	"bytes"
	"errors"
	"io"
	"reflect"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/services/gateway/internal/jsonerr"
)

// marshaler is the generated routes' JSON, with errors that name the field.
type marshaler struct{ *runtime.JSONPb }

func (m marshaler) NewDecoder(r io.Reader) runtime.Decoder {
	return runtime.DecoderFunc(func(into any) error {
		data, err := io.ReadAll(r)
		if err != nil {
			return err
		}
		err = m.JSONPb.NewDecoder(bytes.NewReader(data)).Decode(into)
		if err == nil || errors.Is(err, io.EOF) {
			return err
		}
		// Where the body is one field of the request, into points to that field.
		if field := reflect.ValueOf(into).Elem(); field.Kind() == reflect.Pointer {
			into = field.Interface()
		}
		message, ok := into.(proto.Message)
		if !ok {
			return err
		}
		return jsonerr.Proto(m.UnmarshalOptions, message.ProtoReflect().Descriptor(), data, err)
	})
}
