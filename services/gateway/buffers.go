package gateway

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/services/gateway/internal/httpapi"
)

// stallAfter is how long a write to an HTTP client may block before it is charged for.
const stallAfter = 100 * time.Millisecond

// budgeted charges a call's buffers to its tenant and sandbox.
func (g *gateway) budgeted(next handler) handler {
	return func(ctx context.Context, call *relay.Call) error {
		release, err := call.Charge(g.accountOf(callerOf(ctx), sandboxOf(call.First)))
		if err != nil {
			return err
		}
		defer release()
		return next(ctx, call)
	}
}

func sandboxOf(req any) string {
	if named, ok := req.(interface{ GetSandboxId() string }); ok {
		return named.GetSandboxId()
	}
	return ""
}

// accountOf gives keyless visitors shares apart from those of the tenant that they visit.
func (g *gateway) accountOf(c *caller, sandbox string) budget.Account {
	if c.isVisitor() {
		return g.buffers.Account("visitors of "+c.Tenant, sandbox)
	}
	return g.buffers.Account(c.Tenant, sandbox)
}

// edgeCall is a gRPC call that an HTTP edge makes for its client.
type edgeCall struct{ authorization, sandbox string }

// accountOfEdge has one share for all callers whose key has ended, or cannot be checked just now.
func (g *gateway) accountOfEdge(call edgeCall) budget.Account {
	c, err := g.admit(context.Background(), call.authorization, "")
	if err != nil {
		return g.buffers.Account("", "unknown")
	}
	return g.accountOf(c, call.sandbox)
}

// noteCaller tells an HTTP connection whose answers it is about to carry.
func noteCaller(ctx context.Context, req any) {
	conn, ok := httpapi.ConnOf(ctx).(*budgetedConn)
	if !ok {
		return
	}
	md, _ := metadata.FromOutgoingContext(ctx)
	conn.lastCall.Store(&edgeCall{strings.Join(md.Get("authorization"), ""), sandboxOf(req)})
}

func noteUnaryCaller(
	ctx context.Context, method string, req, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	noteCaller(ctx, req)
	return invoke(ctx, method, req, reply, conn, options...)
}

func noteStreamCaller(
	ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn,
	method string, open grpc.Streamer, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, options...)
	if err != nil {
		return nil, err
	}
	return &notingStream{ClientStream: stream}, nil
}

// notingStream calls noteCaller with its first message, which names the sandbox.
type notingStream struct {
	grpc.ClientStream
	noted bool
}

func (s *notingStream) SendMsg(req any) error {
	if !s.noted {
		s.noted = true
		noteCaller(s.Context(), req)
	}
	return s.ClientStream.SendMsg(req)
}

// budgetedListener wraps the connections that split has sorted as HTTP.
type budgetedListener struct {
	net.Listener
	accountOf func(edgeCall) budget.Account
}

func (l budgetedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &budgetedConn{sniffedConn: conn.(*sniffedConn), accountOf: l.accountOf}, nil
}

// budgetedConn charges for an HTTP client that does not read. The edges hold replies that
// the relay has already passed on, so the relay's own count ends too early for those.
type budgetedConn struct {
	*sniffedConn
	accountOf func(edgeCall) budget.Account
	lastCall  atomic.Pointer[edgeCall]
}

func (c *budgetedConn) Write(p []byte) (int, error) {
	call := c.lastCall.Load()
	if call == nil {
		return c.sniffedConn.Write(p)
	}
	// An edge holds the bytes, the message that it made them from, and its stream's window.
	held := 2*int64(len(p)) + limits.StreamWindowBytes
	account := func() budget.Account { return c.accountOf(*call) }
	defer budget.IfStalled(stallAfter, account, held, func() { c.Close() })()
	return c.sniffedConn.Write(p)
}
