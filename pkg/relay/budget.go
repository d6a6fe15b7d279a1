package relay

import (
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/limits"
)

const (
	// writeQuota is how much of a stream gRPC queues before SendMsg blocks.
	writeQuota = 64 << 10
	// prefixBytes is what gRPC puts before each message.
	prefixBytes = 5
	// messageOverhead is about what it takes to keep any message in gRPC's queue.
	messageOverhead = 256
)

// The budget counts messages by their length, so their buffers must not be much larger.
func init() { limits.FitBuffersToChunks() }

// NewBudget makes the budget for all the calls that one process relays.
func NewBudget() *budget.Budget {
	return budget.New(budget.Limits{
		Name:    "relay",
		What:    "data waiting in its calls; read or end some, and try again",
		Total:   limits.RelayBytes,
		Sandbox: limits.SandboxRelayBytes,
		Reserve: 8 << 20,
	})
}

// Charge counts what the call holds against an account: its first message until
// release is called, and each forwarded message until it has been written out.
func (c *Call) Charge(account budget.Account) (release func(), err error) {
	size := int64(proto.Size(c.First)) + messageOverhead
	if err := take(account, size); err != nil {
		return nil, err
	}
	c.account = account
	return func() { account.Release(size) }, nil
}

var collections = rate.Sometimes{Interval: 5 * time.Second}

// take starts a garbage collection when there is no room. gRPC does not free what it
// had queued for a connection that broke, so only a collection gives those bytes back.
func take(account budget.Account, n int64) error {
	err := account.Take(n)
	if err != nil {
		collections.Do(func() { go runtime.GC() })
	}
	return err
}

// sender sends one direction of a call, within a budget.
type sender struct {
	stream  interface{ SendMsg(any) error }
	account budget.Account
	// queued is how many bytes gRPC has accepted and not yet written.
	queued *atomic.Int64
}

func (c *Call) senderTo(stream interface{ SendMsg(any) error }) sender {
	return sender{stream: stream, account: c.account, queued: new(atomic.Int64)}
}

// send fails with apierr.LimitReached if the budget has no room.
func (s sender) send(wire mem.BufferSlice) error {
	// While SendMsg blocks we read nothing, so the other side fills its whole window.
	if s.queued.Load() >= writeQuota {
		if err := take(s.account, limits.StreamWindowBytes); err != nil {
			return apierr.Partly(err)
		}
		defer s.account.Release(limits.StreamWindowBytes)
	}
	size := int64(wire.Len()) + prefixBytes
	if err := take(s.account, size+messageOverhead); err != nil {
		return apierr.Partly(err)
	}
	s.queued.Add(size)
	// The release must not refer to the stream, from which the marker can be reached.
	account, queued := s.account, s.queued
	end := newMarker(func() {
		queued.Add(-size)
		account.Release(size + messageOverhead)
	})
	defer end.Free()
	return s.stream.SendMsg(&frame{append(slices.Clip(wire), end)})
}

// marker is an empty buffer at the end of a message, which tells when gRPC is done with
// the message. SendMsg returns before that, and the whole call may too.
type marker struct {
	mem.Buffer
	references atomic.Int32
	release    func()
	cleanup    runtime.Cleanup
}

func newMarker(release func()) *marker {
	m := &marker{Buffer: mem.SliceBuffer(nil), release: release}
	m.references.Store(1)
	m.cleanup = runtime.AddCleanup(m, func(release func()) { release() }, release)
	return m
}

func (m *marker) Ref() { m.references.Add(1) }

func (m *marker) Free() {
	if m.references.Add(-1) == 0 {
		m.cleanup.Stop()
		m.release()
	}
}
