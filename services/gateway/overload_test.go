package gateway

import (
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
)

func newCaller(t *testing.T, keyID, scope string) *caller {
	answer := &fleetv1.AuthenticateResponse{Tenant: "acme", KeyId: keyID, SandboxId: scope, RequestsPerSecond: 20}
	key := newValidKey(answer)
	t.Cleanup(key.end)
	return &caller{AuthenticateResponse: answer, key: key}
}

func TestVisitorsHaveARateOfTheirOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &shares{tenants: map[string]*share{}}
		admitted := func(c *caller, calls int) (n int, refusal error) {
			for range calls {
				end, err := s.admit(t.Context(), c)
				if err != nil {
					return n, err
				}
				end()
				n++
			}
			return n, nil
		}
		began := time.Now()
		n, err := admitted(newCaller(t, "public", "a:0"), 2*visitsPerSecond)
		if n != visitsPerSecond || !apierr.LimitReached.Has(err) || strings.Contains(err.Error(), "acme") {
			t.Errorf("%d visits, and then %v", n, err)
		}
		for name, c := range map[string]*caller{
			"another sandbox's visitors": newCaller(t, "public", "b:0"),
			"a token":                    newCaller(t, "token", "a"),
			"a key":                      newCaller(t, "key", ""),
		} {
			if _, err := admitted(c, 10); err != nil || time.Since(began) > 0 {
				t.Errorf("%s: %v, after %s", name, err, time.Since(began))
			}
		}
	})
}

func TestHTTPClientsThatDoNotReadStayWithinTheShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		buffers := budget.New(budget.Limits{Total: 100 << 20, Sandbox: 10 << 20})
		accountOf := func(call edgeCall) budget.Account { return buffers.Account("acme", call.sandbox) }
		results := make(chan error, 20)
		var clients []net.Conn
		for range cap(results) {
			ours, client := net.Pipe()
			clients = append(clients, client)
			conn := &budgetedConn{sniffedConn: &sniffedConn{Conn: ours, release: func() {}}, accountOf: accountOf}
			conn.lastCall.Store(&edgeCall{sandbox: "a"})
			go func() {
				defer conn.Close()
				_, err := conn.Write(make([]byte, 512<<10))
				results <- err
			}()
		}
		time.Sleep(stallAfter)
		synctest.Wait()
		if len(results) != 15 || buffers.Held() != 10<<20 {
			t.Errorf("%d were cut, and %d bytes are held", len(results), buffers.Held())
		}
		for _, client := range clients {
			_, _ = io.Copy(io.Discard, client)
		}
		synctest.Wait()
		whole := 0
		for range cap(results) {
			if err := <-results; !errors.Is(err, io.ErrClosedPipe) {
				whole++
			}
		}
		if whole != 5 || buffers.Held() != 0 {
			t.Errorf("%d were written whole, and %d bytes are held", whole, buffers.Held())
		}
	})
}
