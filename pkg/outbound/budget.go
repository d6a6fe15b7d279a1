package outbound

import (
	"context"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
)

const (
	totalBytes   = 1 << 30
	sandboxBytes = 256 << 20

	// freeHeadCost is how much of each head is not charged for. The limits on counts bound
	// that part, and so no ordinary request is ever refused for others' sake.
	freeHeadCost = 32 << 10
	// fieldCost is about what a header field takes in memory beyond its text.
	fieldCost = 256
	// headCopies counts a head's text as it is read, as it is parsed, and as it is sent on.
	headCopies = 3

	// windowBytes is how much of a body HTTP/2 buffers for a reader that is stuck.
	windowBytes = 1 << 20
	stallAfter  = time.Second
)

// NewBudget makes the budget for all the requests that one process forwards.
func NewBudget() *budget.Budget {
	return budget.New(budget.Limits{
		Name:    "outbound",
		What:    "data waiting in its requests; send smaller headers, or fewer requests at once",
		Total:   totalBytes,
		Sandbox: sandboxBytes,
	})
}

// take fails with a RefusedError.
func take(account budget.Account, n int64) error {
	if n == 0 {
		return nil
	}
	if err := account.Take(n); err != nil {
		return &RefusedError{Reason: apierr.Message(err)}
	}
	return nil
}

func headCost(textBytes, fields int) int64 {
	return max(0, headCopies*int64(textBytes)+fieldCost*int64(fields)-freeHeadCost)
}

func headerCost(firstLine int, h http.Header) int64 {
	textBytes, fields := firstLine, 0
	for name, values := range h {
		fields += len(values)
		for _, value := range values {
			textBytes += len(name) + len(value)
		}
	}
	return headCost(textBytes, fields)
}

// ChargeHead counts a request's head until release is called. It fails with a RefusedError.
func ChargeHead(account budget.Account, r *http.Request) (release func(), err error) {
	cost := headerCost(len(r.Method)+len(r.Host)+len(r.RequestURI), r.Header)
	if err := take(account, cost); err != nil {
		return nil, err
	}
	return sync.OnceFunc(func() { account.Release(cost) }), nil
}

// chargeAnswer counts an answer's head until its request ends, and its body while that is not read.
func chargeAnswer(account budget.Account, resp *http.Response) error {
	cost := headerCost(len(resp.Status), resp.Header)
	if err := take(account, cost); err != nil {
		return err
	}
	if cost > 0 {
		context.AfterFunc(resp.Request.Context(), func() { account.Release(cost) })
	}
	if resp.ProtoMajor == 2 {
		resp.Body = chargeStalls(resp.Request.Context(), account, resp.Body, resp.ContentLength)
	}
	return nil
}

// chargeStalls wraps an HTTP/2 body. HTTP/1 leaves what is not read in the kernel's socket.
func chargeStalls(ctx context.Context, account budget.Account, body io.ReadCloser, length int64) io.ReadCloser {
	if length < 0 || length > windowBytes {
		length = windowBytes
	}
	if length <= freeHeadCost {
		return body
	}
	b := &stallingBody{ReadCloser: body, account: account, buffered: length}
	context.AfterFunc(ctx, func() { b.setWaiting(false, true) })
	return b
}

// stallingBody charges for its buffer when a long time passes between two reads. If there
// is no room it closes the body, which frees the buffer and fails the next read.
type stallingBody struct {
	io.ReadCloser
	account  budget.Account
	buffered int64

	mu       sync.Mutex
	endStall func()
	ended    bool
}

func (b *stallingBody) Read(p []byte) (int, error) {
	b.setWaiting(false, false)
	n, err := b.ReadCloser.Read(p)
	b.setWaiting(err == nil, false)
	return n, err
}

// setWaiting says whether the body is waiting for its next read, and whether its request has ended.
func (b *stallingBody) setWaiting(waiting, ended bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.endStall != nil {
		b.endStall()
		b.endStall = nil
	}
	b.ended = b.ended || ended
	if waiting && !b.ended {
		account := func() budget.Account { return b.account }
		b.endStall = budget.IfStalled(stallAfter, account, b.buffered, func() { b.Close() })
	}
}

// RefuseHead answers a request that ChargeHead has refused. The head is in memory until the
// answer is written, so a client that does not read it loses the connection.
func RefuseHead(w http.ResponseWriter, r *http.Request, conn *HeadConn, host string, err error) {
	clear(r.Header)
	defer time.AfterFunc(stallAfter, func() { conn.Close() }).Stop()
	Refuse(w, host, err)
	_ = http.NewResponseController(w).Flush() // It fails if the client has left.
}
