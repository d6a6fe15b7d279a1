package e2b

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
)

func signedRequest(ctx context.Context, from, path, token string) *http.Request {
	sum := sha256.Sum256([]byte(path + ":read::" + token))
	query := url.Values{"path": {path}, "signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])}}
	r := httptest.NewRequestWithContext(ctx, http.MethodGet, "/files?"+query.Encode(), nil)
	r.RemoteAddr = from + ":1234"
	return r
}

func TestOneTenantPushesOutOnlyItsOwnSigners(t *testing.T) {
	e := &Edge{directory: &directory{}}
	e.signers.add("small", "quiet", "its token")
	for i := range 3 * maxSigners {
		e.signers.add("large", fmt.Sprint(i), fmt.Sprint("token ", i))
	}
	if n := len(e.signers.all()); n != maxSigners {
		t.Errorf("%d are kept", n)
	}
	last := fmt.Sprint(3*maxSigners - 1)
	for token, want := range map[string]string{"its token": "quiet", "token " + last: last, "token 0": ""} {
		if got, _, _ := e.findSigner(signedRequest(t.Context(), "192.0.2.1", "/a", token), ""); got != want {
			t.Errorf("%s: got %q, want %q", token, got, want)
		}
	}
}

func TestAFloodOfBadURLsDelaysOthersByOneSearch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := new(Edge)
		e.signers.add("a", "box", "token")
		bad := signedRequest(t.Context(), "192.0.2.1", "/a", "guess")
		endFirst, err := e.searches.await(t.Context(), clientOf(bad))
		if err != nil {
			t.Fatal(err)
		}
		var flood sync.WaitGroup
		var ran, ranBefore atomic.Int32
		for range maxSearchesWaiting - 1 {
			flood.Go(func() {
				end, _ := e.searches.await(t.Context(), clientOf(bad))
				ran.Add(1)
				end()
			})
		}
		good := signedRequest(t.Context(), "192.0.2.2", "/a", "token")
		flood.Go(func() {
			end, _ := e.searches.await(t.Context(), clientOf(good))
			ranBefore.Store(ran.Load())
			end()
		})
		synctest.Wait()
		if _, _, err := e.findSigner(bad, ""); !apierr.LimitReached.Has(err) {
			t.Errorf("one more of the flood got %v", err)
		}
		if _, token, err := e.findSigner(good, "box"); token != "token" {
			t.Errorf("a URL that names its sandbox waits for no search, but got %v", err)
		}
		endFirst()
		flood.Wait()
		if ranBefore.Load() != 0 || len(e.searches.clients) != 0 {
			t.Errorf("%d went first, and %d clients are remembered", ranBefore.Load(), len(e.searches.clients))
		}
	})
}

// directory knows no signer. With hold, it answers only once that is closed.
type directory struct {
	fleetv1.DirectoryServiceClient
	hold  chan struct{}
	asked atomic.Int32
}

func (d *directory) FindSigner(
	context.Context, *fleetv1.FindSignerRequest, ...grpc.CallOption,
) (*fleetv1.FindSignerResponse, error) {
	d.asked.Add(1)
	if d.hold != nil {
		<-d.hold
	}
	return &fleetv1.FindSignerResponse{}, nil
}

func TestAFloodAsksTheSchedulerOnceAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := &directory{hold: make(chan struct{})}
		e := &Edge{directory: slow}
		e.signers.add("a", "box", "token")
		var flood sync.WaitGroup
		for i := range 100 {
			flood.Go(func() {
				bad := signedRequest(t.Context(), fmt.Sprint("192.0.2.", i), "/a", "guess")
				if _, _, err := e.findSigner(bad, ""); !apierr.Unauthenticated.Has(err) {
					t.Errorf("a guess got %v", err)
				}
			})
		}
		synctest.Wait()
		good := signedRequest(t.Context(), "192.0.2.1", "/a", "token")
		if sandbox, _, err := e.findSigner(good, ""); sandbox != "box" {
			t.Errorf("a known token got %v", err)
		}
		if n := slow.asked.Load(); n != 1 {
			t.Errorf("%d questions are under way", n)
		}
		close(slow.hold)
		flood.Wait()
	})
}
