package gateway

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// slowDirectory answers about keys as they were when it was asked, after a delay.
type slowDirectory struct {
	fleetv1.DirectoryServiceClient
	delay time.Duration

	mu      sync.Mutex
	answers map[[sha256.Size]byte]*fleetv1.AuthenticateResponse
	// revoked has one id for each epoch after the first.
	revoked []string
	lookups int
}

func (d *slowDirectory) add(answer *fleetv1.AuthenticateResponse) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.answers[sha256.Sum256([]byte(answer.KeyId))] = answer
}

// revoke announces one id, and ends that key and its tokens.
func (d *slowDirectory) revoke(id string, tokens ...string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.revoked = append(d.revoked, id)
	for _, secret := range append(tokens, id) {
		delete(d.answers, sha256.Sum256([]byte(secret)))
	}
}

func (d *slowDirectory) Authenticate(
	_ context.Context, req *fleetv1.AuthenticateRequest, _ ...grpc.CallOption,
) (*fleetv1.AuthenticateResponse, error) {
	d.mu.Lock()
	answer := d.answers[[sha256.Size]byte(req.KeySha256)]
	d.lookups++
	d.mu.Unlock()
	time.Sleep(d.delay)
	if answer == nil {
		return nil, apierr.Unauthenticated.New("revoked")
	}
	return answer, nil
}

func (d *slowDirectory) GetKeyEpoch(
	_ context.Context, req *fleetv1.GetKeyEpochRequest, _ ...grpc.CallOption,
) (*fleetv1.GetKeyEpochResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	resp := &fleetv1.GetKeyEpochResponse{Epoch: int64(1 + len(d.revoked))}
	if req.Since > 0 {
		resp.Changes = &fleetv1.KeyChanges{KeyIds: d.revoked[req.Since-1:]}
	}
	return resp, nil
}

// withKeys runs a test on a clock of its own, with keys that keep up.
func withKeys(t *testing.T, delay time.Duration, test func(*testing.T, *keys, *slowDirectory)) {
	synctest.Test(t, func(t *testing.T) {
		d := &slowDirectory{delay: delay, answers: map[[sha256.Size]byte]*fleetv1.AuthenticateResponse{}}
		k := newKeys(d)
		go k.keepUp(t.Context())
		synctest.Wait()
		test(t, k, d)
		time.Sleep(time.Minute) // The lookups that are under way end.
	})
}

func TestRevocationsCostOtherKeysNoLookup(t *testing.T) {
	withKeys(t, 0, func(t *testing.T, k *keys, d *slowDirectory) {
		const others = 1000
		for i := range others {
			d.add(&fleetv1.AuthenticateResponse{Tenant: "a", KeyId: fmt.Sprint("key-", i)})
		}
		for round := range 3 {
			for i := range others {
				if _, err := k.check(t.Context(), fmt.Sprint("key-", i)); err != nil {
					t.Fatal(err)
				}
			}
			d.revoke(fmt.Sprint("token-", round))
			time.Sleep(2 * epochInterval)
		}
		k.mu.Lock()
		defer k.mu.Unlock()
		if d.lookups != others || len(k.changes.last) > 0 {
			t.Errorf("%d keys took %d lookups, and %d changes are still kept", others, d.lookups, len(k.changes.last))
		}
	})
}

func TestARevocationOvertakesASlowAnswer(t *testing.T) {
	withKeys(t, 5*epochInterval, func(t *testing.T, k *keys, d *slowDirectory) {
		d.add(&fleetv1.AuthenticateResponse{KeyId: "key"})
		go func() { _, _ = k.check(t.Context(), "key") }()
		synctest.Wait()
		d.revoke("key")
		time.Sleep(3 * epochInterval)
		if _, err := k.check(t.Context(), "key"); !apierr.Unauthenticated.Has(err) {
			t.Errorf("a call that came after the revocation got %v", err)
		}
	})
}

func TestARevocationEndsTheCallsOfAKeysTokens(t *testing.T) {
	// A scheduler of the first release names no maker.
	for _, maker := range []string{"key", ""} {
		withKeys(t, 0, func(t *testing.T, k *keys, d *slowDirectory) {
			d.add(&fleetv1.AuthenticateResponse{KeyId: "token", SandboxId: "box", MakerId: maker})
			c, err := k.check(t.Context(), "token")
			if err != nil {
				t.Fatal(err)
			}
			c.key.calls.Add(1)
			d.revoke("key", "token")
			time.Sleep(2 * epochInterval)
			if c.key.life.Err() == nil {
				t.Errorf("with the maker %q, the token's calls go on", maker)
			}
		})
	}
}
