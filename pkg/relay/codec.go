package relay

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
)

// frame is a message that stays in gRPC's own buffers. Decoded, a hostile one could
// take a hundred times its size, and an honest stream would keep the collector busy.
type frame struct{ wire mem.BufferSlice }

// codec passes frames through, and leaves all else to protobuf.
type codec struct{ encoding.CodecV2 }

var frames = codec{encoding.GetCodecV2(proto.Name)}

// ServerOption must be given to a server that relays.
var ServerOption = grpc.ForceServerCodecV2(frames)

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	if f, ok := v.(*frame); ok {
		f.wire.Ref()
		return f.wire, nil
	}
	return c.CodecV2.Marshal(v)
}

func (c codec) Unmarshal(wire mem.BufferSlice, v any) error {
	if f, ok := v.(*frame); ok {
		wire.Ref()
		f.wire = wire
		return nil
	}
	return c.CodecV2.Unmarshal(wire, v)
}
