package gateway

import (
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/services/gateway/internal/httpapi"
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

func TestAStalledDownloadIsChargedToItsCaller(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	grpcSide, httpSide := split(listener, nil)
	server := grpc.NewServer()
	go server.Serve(grpcSide) //nolint:errcheck // It ends with the test.
	defer server.Stop()
	self, err := grpc.NewClient(listener.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStreamInterceptor(noteStreamCaller))
	if err != nil {
		t.Fatal(err)
	}
	defer self.Close()

	download := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := metadata.AppendToOutgoingContext(r.Context(), "authorization", "Bearer key")
		_, err := airlockv1.NewFileServiceClient(self).ReadFile(ctx, &airlockv1.ReadFileRequest{SandboxId: "a"})
		for err == nil {
			_, err = w.Write(make([]byte, 1<<20))
		}
	})
	charged := make(chan edgeCall, 100)
	accountOf := func(call edgeCall) budget.Account {
		charged <- call
		return budget.Account{}
	}
	go httpapi.Serve(t.Context(), download, budgetedListener{httpSide, accountOf}) //nolint:errcheck // Likewise.
	resp, err := http.Get("http://" + listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	select {
	case call := <-charged:
		if call != (edgeCall{"Bearer key", "a"}) {
			t.Errorf("got %v", call)
		}
	case <-time.After(time.Minute):
		t.Error("no one was charged")
	}
}
