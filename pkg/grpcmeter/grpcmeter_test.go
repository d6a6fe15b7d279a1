package grpcmeter

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
)

const testShare = 1 << 20

func newTestBudget() (*budget.Budget, func() budget.Account) {
	b := budget.New(budget.Limits{Name: "test", Total: 100 * testShare, Sandbox: testShare})
	return b, func() budget.Account { return b.Account("tenant", "sandbox") }
}

// script is a peer whose bytes are all there, and that takes whatever it is sent.
type script struct {
	net.Conn
	bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)  { return s.Buffer.Read(p) }
func (s *script) Write(p []byte) (int, error) { return len(p), nil }
func (s *script) Close() error                { return nil }

// newClientScript has sent its preface, and sends frames through the Framer.
func newClientScript() (*script, *http2.Framer) {
	s := new(script)
	s.WriteString(http2.ClientPreface)
	return s, http2.NewFramer(&s.Buffer, nil)
}

// begin opens a stream, and sends a part of a message in padded frames.
func begin(frames *http2.Framer, stream uint32, size, sent int) {
	_ = frames.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, EndHeaders: true})
	data := binary.BigEndian.AppendUint32([]byte{0}, uint32(size))
	for piece := range slices.Chunk(append(data, make([]byte, sent)...), 10_000) {
		_ = frames.WriteDataPadded(stream, false, piece, make([]byte, 7))
	}
}

func TestWhatIsCharged(t *testing.T) {
	const size, sent = 500_000, 200_000
	for name, c := range map[string]struct {
		then func(client, server *http2.Framer)
		want int64
	}{
		"an unfinished message": {func(_, _ *http2.Framer) {}, sent},
		"and a small one":       {func(client, _ *http2.Framer) { begin(client, 3, freeBytes, 1000) }, sent},
		"and another":           {func(client, _ *http2.Framer) { begin(client, 3, size, 1000) }, sent + 1000},
		"finished": {func(client, _ *http2.Framer) {
			_ = client.WriteData(1, false, make([]byte, size-sent))
		}, 0},
		"reset by the client": {func(client, _ *http2.Framer) { _ = client.WriteRSTStream(1, http2.ErrCodeCancel) }, 0},
		"ended by the client": {func(client, _ *http2.Framer) { _ = client.WriteData(1, true, nil) }, 0},
		"answered, and still sent": {func(client, server *http2.Framer) {
			_ = server.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, EndHeaders: true, EndStream: true})
			begin(client, 1, size, sent)
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			b, account := newTestBudget()
			peer, client := newClientScript()
			conn := Server(peer, account)
			begin(client, 1, size, sent)
			_, _ = io.Copy(io.Discard, conn)
			c.then(client, http2.NewFramer(conn, nil))
			if _, err := io.Copy(io.Discard, conn); err != nil || b.Held() != c.want {
				t.Errorf("%d bytes are held (%v), want %d", b.Held(), err, c.want)
			}
			conn.Close()
			if b.Held() != 0 {
				t.Errorf("%d bytes are held after the close", b.Held())
			}
		})
	}
}

func TestAPeerThatFinishesNoMessageIsCutOff(t *testing.T) {
	b, account := newTestBudget()
	peer, client := newClientScript()
	for stream := uint32(1); stream < 100; stream += 2 {
		begin(client, stream, 300_000, 299_999)
	}
	_, err := io.Copy(io.Discard, Server(peer, account))
	if !apierr.LimitReached.Has(err) || b.Held() > testShare {
		t.Errorf("got %v with %d bytes held, want LIMIT_REACHED within %d", err, b.Held(), testShare)
	}
}

type meteredListener struct {
	net.Listener
	account func() budget.Account
}

func (l meteredListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return Server(conn, l.account), nil
}

// Real gRPC passes far more than the budget, in both directions, since each message that ends is released.
func TestRealCallsLeaveNothingCharged(t *testing.T) {
	b, account := newTestBudget()
	var large atomic.Int32
	counting := func() budget.Account {
		large.Add(1)
		return account()
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		echo := new(wrapperspb.BytesValue)
		if err := stream.RecvMsg(echo); err != nil {
			return err
		}
		return stream.SendMsg(echo)
	}))
	defer server.Stop()
	go func() { _ = server.Serve(meteredListener{listener, counting}) }()
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
			return Client(conn, counting), err
		}))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	const calls = 20
	for i := range calls {
		sent, got := wrapperspb.Bytes(bytes.Repeat([]byte{byte(i)}, 700_000)), new(wrapperspb.BytesValue)
		if err := conn.Invoke(t.Context(), "/echo/Echo", sent, got); err != nil || !proto.Equal(sent, got) {
			t.Fatalf("call %d: %v", i, err)
		}
	}
	if b.Held() != 0 || large.Load() != 2*calls {
		t.Errorf("%d bytes are held after %d large messages, want 0 after %d", b.Held(), large.Load(), 2*calls)
	}
}

// However the bytes are cut into reads, the same is charged, and never more than has come.
func FuzzServer(f *testing.F) {
	peer, client := newClientScript()
	begin(client, 1, 300_000, 300)
	begin(client, 3, 2, 20)
	_ = client.WriteRSTStream(3, 0)
	f.Add(peer.Bytes(), uint8(3))
	f.Fuzz(func(t *testing.T, wire []byte, piece uint8) {
		charge := func(piece int) int64 {
			b, account := newTestBudget()
			conn := Server(&script{Buffer: *bytes.NewBuffer(wire)}, account)
			for buffer := make([]byte, piece); ; {
				if _, err := conn.Read(buffer); err != nil {
					break
				}
			}
			held := b.Held()
			conn.Close()
			if held > int64(len(wire)) || b.Held() != 0 {
				t.Fatalf("%d bytes were held for %d, and %d after the close", held, len(wire), b.Held())
			}
			return held
		}
		if whole, cut := charge(len(wire)+1), charge(int(piece)+1); whole != cut && len(wire) < testShare {
			t.Fatalf("%d bytes are held after one read, and %d after many", whole, cut)
		}
	})
}
