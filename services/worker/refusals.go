package worker

import (
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/relay"
)

// withRefusals adds to the reply that ends a command what the sandbox was refused
// meanwhile. It returns a message to append, which protobuf merges into the reply.
func (w *Worker) withRefusals(call *relay.Call, id string) func(wire []byte) proto.Message {
	since := time.Now()
	switch call.First.(type) {
	case *airlockv1.ExecRequest:
		return func([]byte) proto.Message { return &airlockv1.ExecResponse{Refused: w.egress.refusals(id, since)} }
	case *airlockv1.StreamExecRequest, *airlockv1.AttachProcessRequest:
		ended := false
		return func(wire []byte) proto.Message {
			const largestControlEvent = 4 << 10
			var event airlockv1.ProcessEvent
			if ended || len(wire) > largestControlEvent || proto.Unmarshal(wire, &event) != nil {
				return nil
			}
			if started := event.GetStarted().GetStartTime(); started != nil && started.AsTime().Before(since.Add(-time.Second)) {
				since = started.AsTime() // It was running before this call.
			}
			if ended = event.GetExit() != nil; !ended {
				return nil
			}
			return &airlockv1.ProcessEvent{Refused: w.egress.refusals(id, since)}
		}
	}
	return nil
}
