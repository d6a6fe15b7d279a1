// Package relay passes the calls of a gRPC service on to another server, so
// that gateway and worker need no code for each method.
package relay

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/daemon"
)

// InSandbox lists the services that a guest's agent answers. The first message
// of each of their calls has a sandbox_id.
var InSandbox = []protoreflect.ServiceDescriptor{
	airlockv1.File_airlock_v1_process_proto.Services().Get(0),
	airlockv1.File_airlock_v1_file_proto.Services().Get(0),
	airlockv1.File_airlock_v1_port_proto.Services().Get(0),
}

// Call is an incoming call whose first message has arrived.
type Call struct {
	Method protoreflect.MethodDescriptor
	First  proto.Message
	// Overhear, if set, gets each reply that is forwarded, in wire format.
	Overhear func([]byte)
	// BeforeReply, if set, runs before each reply is forwarded, and may fail the call instead.
	BeforeReply func() error
	// Moved, if set, is called for each message that is forwarded, either way.
	Moved func()

	stream  grpc.ServerStream
	in      protoreflect.MessageType
	account budget.Account
}

// Register has server hand every call of the services to handle.
func Register(server *grpc.Server, handle func(context.Context, *Call) error, services ...protoreflect.ServiceDescriptor) {
	for _, service := range services {
		desc := &grpc.ServiceDesc{ServiceName: string(service.FullName()), Metadata: service.ParentFile().Path()}
		for i := range service.Methods().Len() {
			method := service.Methods().Get(i)
			in := messageType(method.Input())
			// On the wire a unary call is a stream of one message each way. It is
			// declared as a stream so that the server's stream interceptor sees it.
			desc.Streams = append(desc.Streams, grpc.StreamDesc{
				StreamName: string(method.Name()), ClientStreams: method.IsStreamingClient(), ServerStreams: true,
				Handler: func(_ any, stream grpc.ServerStream) error {
					// A compressed copy of a reply would escape the budget.
					if err := grpc.SetSendCompressor(stream.Context(), encoding.Identity); err != nil {
						return err
					}
					call := &Call{Method: method, First: in.New().Interface(), stream: stream, in: in}
					if err := call.awaitFirst(); errors.Is(err, io.EOF) {
						return apierr.Invalid.New("the call ended before its first message")
					} else if err != nil {
						return err
					}
					return handle(stream.Context(), call)
				},
			})
		}
		server.RegisterService(desc, nil)
	}
}

// firstDeadline is how long a call's first message may take to arrive.
const firstDeadline = time.Minute

// awaitFirst heeds the call's context, which an interceptor may end and RecvMsg would ignore.
func (c *Call) awaitFirst() error {
	arrived := make(chan error, 1)
	go func() { arrived <- c.receiveFirst() }() // It ends with the call.
	select {
	case err := <-arrived:
		return err
	case <-c.stream.Context().Done():
		return c.stream.Context().Err()
	case <-time.After(firstDeadline):
		return apierr.Invalid.New("the call's first message did not arrive within %s", firstDeadline)
	}
}

func (c *Call) receiveFirst() (err error) {
	defer daemon.Recover(c.stream.Context(), "read a call's first message", &err)
	return c.stream.RecvMsg(c.First)
}

func messageType(d protoreflect.MessageDescriptor) protoreflect.MessageType {
	t, err := protoregistry.GlobalTypes.FindMessageByName(d.FullName())
	if err != nil {
		panic(err) // A generated file registers its own imports.
	}
	return t
}

// SandboxID is the sandbox that a call of an InSandbox service is for.
func (c *Call) SandboxID() string {
	return c.First.(interface{ GetSandboxId() string }).GetSandboxId()
}

// Accept tells the caller of a client stream to send the rest.
func (c *Call) Accept() error {
	if !c.Method.IsStreamingClient() {
		return nil
	}
	return c.stream.SendHeader(nil)
}

// Reply sends the caller one message.
func (c *Call) Reply(reply proto.Message) error { return c.stream.SendMsg(reply) }

// Hop says how to forward a call.
type Hop struct {
	Conn grpc.ClientConnInterface
	// AwaitAccept holds a client stream's later messages back until the server
	// has called Accept. So a call that it refuses can be forwarded elsewhere.
	AwaitAccept bool
	// Check may refuse each of those messages.
	Check func(proto.Message) error
	// CheckReply may refuse each reply, which it gets in wire format.
	CheckReply func([]byte) error
	// Amend, with CheckReply, may give fields to add to each reply.
	Amend func([]byte) proto.Message
}

// Forward makes the call on another server, and relays it to its end.
func (c *Call) Forward(ctx context.Context, hop Hop) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	desc := &grpc.StreamDesc{ClientStreams: c.Method.IsStreamingClient(), ServerStreams: c.Method.IsStreamingServer()}
	next, err := hop.Conn.NewStream(ctx, desc, fmt.Sprintf("/%s/%s", c.Method.Parent().FullName(), c.Method.Name()), grpc.ForceCodecV2(frames))
	if err != nil {
		return &NotSentError{err}
	}
	// When sending fails, receiving says why.
	if next.SendMsg(c.First) == nil && desc.ClientStreams && (!hop.AwaitAccept || accepted(next)) {
		go func() {
			// A broken upload must reach the server as broken, not as complete.
			if err := c.forwardRequests(ctx, next, hop.Check); err != nil {
				cancel(err)
			}
		}()
	}
	replies := c.senderTo(c.stream)
	for {
		reply := new(frame)
		if err := next.RecvMsg(reply); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			cause := context.Cause(ctx)
			if apierr.Invalid.Has(cause) || apierr.LimitReached.Has(cause) || apierr.Internal.Has(cause) {
				return apierr.Partly(cause)
			}
			return err
		}
		if err := c.passOn(reply, hop, replies); err != nil || !desc.ServerStreams {
			return err
		}
	}
}

func (c *Call) passOn(reply *frame, hop Hop, replies sender) error {
	defer reply.wire.Free()
	c.noteMoved()
	if c.BeforeReply != nil {
		if err := c.BeforeReply(); err != nil {
			return err
		}
	}
	if c.Overhear != nil {
		c.Overhear(reply.wire.Materialize())
	}
	if hop.CheckReply == nil {
		return replies.send(reply.wire)
	}
	more, err := hop.inspect(reply)
	if err != nil {
		return err
	}
	return replies.send(append(slices.Clip(reply.wire), mem.SliceBuffer(more)))
}

func (c *Call) noteMoved() {
	if c.Moved != nil {
		c.Moved()
	}
}

// inspect checks a reply, and returns the fields to add to it. Its copy of the reply is
// gone before the reply waits for a reader.
func (hop Hop) inspect(reply *frame) (more []byte, err error) {
	whole := reply.wire.MaterializeToBuffer(mem.DefaultBufferPool())
	defer whole.Free()
	if err := hop.CheckReply(whole.ReadOnlyData()); err != nil || hop.Amend == nil {
		return nil, err
	}
	return proto.Marshal(hop.Amend(whole.ReadOnlyData()))
}

func accepted(next grpc.ClientStream) bool {
	header, err := next.Header()
	return err == nil && header != nil
}

func (c *Call) forwardRequests(
	ctx context.Context, next grpc.ClientStream, check func(proto.Message) error,
) (err error) {
	defer daemon.Recover(ctx, "forward a call's requests", &err)
	requests := c.senderTo(next)
	for {
		req := new(frame)
		err := c.stream.RecvMsg(req)
		if errors.Is(err, io.EOF) {
			return next.CloseSend()
		}
		if err == nil && check != nil {
			decoded := c.in.New().Interface()
			if err = frames.Unmarshal(req.wire, decoded); err == nil {
				err = check(decoded)
			}
		}
		if err != nil {
			req.wire.Free()
			return err
		}
		c.noteMoved()
		err = requests.send(req.wire)
		req.wire.Free()
		if apierr.LimitReached.Has(err) {
			return err
		}
		if err != nil {
			return nil // The server has answered, and receiving says how.
		}
	}
}

// NotSentError means that the other server never got the call.
type NotSentError struct{ Cause error }

func (e *NotSentError) Error() string { return e.Cause.Error() }
func (e *NotSentError) Unwrap() error { return e.Cause }
