package e2b

import (
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/services/gateway/internal/jsonerr"
)

// jsonCodec is Connect's JSON, with errors that name the field. Its value is its name.
type jsonCodec string

func (c jsonCodec) Name() string { return string(c) }

func (jsonCodec) Marshal(message any) ([]byte, error) {
	return protojson.Marshal(message.(proto.Message))
}

func (jsonCodec) Unmarshal(data []byte, into any) error {
	message, lenient := into.(proto.Message), protojson.UnmarshalOptions{DiscardUnknown: true}
	if err := lenient.Unmarshal(data, message); err != nil {
		return jsonerr.Proto(lenient, message.ProtoReflect().Descriptor(), data, err)
	}
	return nil
}
