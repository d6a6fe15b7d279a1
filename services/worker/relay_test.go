package worker

import (
	"bytes"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func FuzzCheckReply(f *testing.F) {
	emptyEntry := []byte{0x0a, 0}
	if checkReply(bytes.Repeat(emptyEntry, 1280)) != nil || checkReply(bytes.Repeat(emptyEntry, 100_000)) == nil {
		f.Fatal("want the longest honest list taken, and a flood of empty entries refused")
	}
	f.Add(bytes.Repeat(emptyEntry, maxReplyFields))
	f.Fuzz(func(t *testing.T, wire []byte) {
		var list airlockv1.ListProcessesResponse
		if checkReply(wire) == nil && proto.Unmarshal(wire, &list) == nil && len(list.Processes) > maxReplyFields {
			t.Fatalf("%d entries got through", len(list.Processes))
		}
	})
}
