package relay

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/limits"
)

const shareBytes = 16 << 20

// agent sends as many chunks as a request's offset says, and reads no upload.
type agent struct {
	airlockv1.UnimplementedFileServiceServer
}

func (agent) ReadFile(req *airlockv1.ReadFileRequest, stream airlockv1.FileService_ReadFileServer) error {
	chunk := &airlockv1.ReadFileResponse{Data: make([]byte, req.GetLength())}
	for range req.Offset {
		if err := stream.Send(chunk); err != nil {
			return err
		}
	}
	return nil
}

func (agent) WriteFile(stream airlockv1.FileService_WriteFileServer) error {
	<-stream.Context().Done()
	return nil
}

type fixture struct {
	t       *testing.T
	budget  *budget.Budget
	address string
	// ended gets the result of each relayed call.
	ended chan error
}

func serve(t *testing.T, register func(*grpc.Server)) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer(append(limits.ServerOptions(), ServerOption)...)
	register(server)
	go server.Serve(listener) //nolint:errcheck // It ends with the test.
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

func dial(t *testing.T, address string) *grpc.ClientConn {
	conn, err := grpc.NewClient(address, append(limits.DialOptions(),
		grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

func newFixture(t *testing.T, check func(proto.Message) error) *fixture {
	f := &fixture{t: t, ended: make(chan error, 2048)}
	f.budget = budget.New(budget.Limits{Total: 8 * shareBytes, Sandbox: shareBytes, Reserve: 1 << 20})
	next := dial(t, serve(t, func(s *grpc.Server) { airlockv1.RegisterFileServiceServer(s, agent{}) }))
	handle := func(ctx context.Context, call *Call) (err error) {
		defer func() { f.ended <- err }()
		release, err := call.Charge(f.budget.Account("tenant", call.SandboxID()))
		if err != nil {
			return err
		}
		defer release()
		return call.Forward(ctx, Hop{Conn: next, Check: check})
	}
	f.address = serve(t, func(s *grpc.Server) { Register(s, handle, InSandbox...) })
	return f
}

func (f *fixture) open(conn *grpc.ClientConn, sandbox string, chunks, size int64) airlockv1.FileService_ReadFileClient {
	req := &airlockv1.ReadFileRequest{SandboxId: sandbox, Offset: chunks, Length: &size}
	stream, err := airlockv1.NewFileServiceClient(conn).ReadFile(f.t.Context(), req)
	if err != nil {
		f.t.Fatal(err)
	}
	return stream
}

func drain(stream airlockv1.FileService_ReadFileClient) error {
	for {
		_, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// awaitRefusals waits until n calls have ended for lack of room.
func (f *fixture) awaitRefusals(n int) {
	for n > 0 {
		select {
		case err := <-f.ended:
			if apierr.LimitReached.Has(err) {
				n--
			}
		case <-time.After(time.Minute):
			f.t.Fatalf("%d more calls should have been refused; %d bytes are held", n, f.budget.Held())
		}
	}
}

func (f *fixture) awaitEmpty() {
	for deadline := time.Now().Add(time.Minute); f.budget.Held() != 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			f.t.Fatalf("%d bytes are still held", f.budget.Held())
		}
		runtime.GC()
	}
}

func TestUnreadRepliesStayWithinTheSandboxsShare(t *testing.T) {
	for name, reply := range map[string]struct{ chunks, size int64 }{
		"endless streams": {1 << 30, limits.ChunkBytes},
		// These calls end at once, while gRPC still holds their replies.
		"single large replies": {1, 3 << 20},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, nil)
			stalled := dial(t, f.address)
			for range 40 {
				f.open(stalled, "full", reply.chunks, reply.size)
			}
			f.awaitRefusals(40 - shareBytes>>20)
			if held := f.budget.Held(); held > shareBytes {
				t.Errorf("%d bytes are held", held)
			}
			conn := dial(t, f.address)
			if err := drain(f.open(conn, "other", 200, limits.ChunkBytes)); err != nil {
				t.Errorf("a download from another sandbox: %v", err)
			}
			if err := drain(f.open(conn, "full", 3, 100)); err != nil {
				t.Errorf("a small call to the full sandbox: %v", err)
			}
			stalled.Close()
			f.awaitEmpty()
		})
	}
}

func (f *fixture) upload(ctx context.Context, conn *grpc.ClientConn) error {
	stream, err := airlockv1.NewFileServiceClient(conn).WriteFile(ctx)
	if err != nil {
		return err
	}
	for err == nil {
		err = stream.Send(&airlockv1.WriteFileRequest{SandboxId: "full", Data: make([]byte, limits.ChunkBytes)})
	}
	_, err = stream.CloseAndRecv()
	return err
}

func TestUnreadUploadsStayWithinTheSandboxsShare(t *testing.T) {
	f := newFixture(t, nil)
	conn := dial(t, f.address)
	results := make(chan error, 40)
	for range cap(results) {
		go func() { results <- f.upload(t.Context(), conn) }()
	}
	f.awaitRefusals(40 - shareBytes>>20)
	if err := <-results; !apierr.LimitReached.Has(err) {
		t.Errorf("the caller got %v", err)
	}
	conn.Close()
	f.awaitEmpty()
}

func TestManyCallsThatAreReadFitInASmallShare(t *testing.T) {
	f := newFixture(t, nil)
	conn := dial(t, f.address)
	var streams []airlockv1.FileService_ReadFileClient
	for range 1024 {
		streams = append(streams, f.open(conn, "busy", 4, 1000))
	}
	for _, stream := range streams {
		if err := drain(stream); err != nil {
			t.Fatal(err)
		}
	}
	f.awaitEmpty()
}

func TestPanicWhileForwardingEndsOnlyItsCall(t *testing.T) {
	f := newFixture(t, func(proto.Message) error { panic("a bug") })
	conn := dial(t, f.address)
	if err := f.upload(t.Context(), conn); !apierr.Internal.Has(err) {
		t.Errorf("got %v, want an internal error", err)
	}
	if err := drain(f.open(conn, "other", 1, 1)); err != nil {
		t.Error(err)
	}
}
