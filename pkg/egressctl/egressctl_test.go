package egressctl

import (
	"bytes"
	"testing"

	"github.com/airlock/airlock/pkg/api/fleetv1"
)

func FuzzReadMessage(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x03\x0a\x01x"))
	f.Add([]byte("\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, wire []byte) {
		var reply fleetv1.ControlReply
		if err := readMessage(bytes.NewReader(wire), &reply); err == nil && len(reply.Error)+4 > len(wire) {
			t.Fatalf("%q gave %q", wire, reply.Error)
		}
	})
}
