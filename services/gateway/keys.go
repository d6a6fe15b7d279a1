package gateway

import (
	"context"
	"crypto/sha256"
	"log/slog"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const (
	// A key in use is checked again in the background after keyRefresh, so no
	// command waits for the database. One unused for keyStale is checked first.
	keyRefresh = 10 * time.Second
	keyStale   = time.Minute
	// lookupDeadline bounds a question to the scheduler, which may be restarting.
	lookupDeadline = 15 * time.Second
	// maxKeyLookups keeps a flood of made-up keys away from the database.
	maxKeyLookups = 64
)

// keys remembers the keys that were valid. While the scheduler cannot say
// otherwise they stay so, and commands go on.
type keys struct {
	directory fleetv1.DirectoryServiceClient

	mu      sync.Mutex
	valid   map[[sha256.Size]byte]*validKey
	lookups map[[sha256.Size]byte]*lookup
}

type validKey struct {
	caller *fleetv1.AuthenticateResponse
	asked  time.Time
}

type lookup struct {
	done chan struct{}
	err  error
}

func newKeys(directory fleetv1.DirectoryServiceClient) *keys {
	return &keys{directory: directory, valid: map[[sha256.Size]byte]*validKey{}, lookups: map[[sha256.Size]byte]*lookup{}}
}

func (k *keys) check(ctx context.Context, key string) (*fleetv1.AuthenticateResponse, error) {
	sum := sha256.Sum256([]byte(key))
	k.mu.Lock()
	known, l := k.valid[sum], k.lookups[sum]
	if l == nil && (known == nil && len(k.lookups) < maxKeyLookups || known != nil && time.Since(known.asked) > keyRefresh) {
		l = &lookup{done: make(chan struct{})}
		k.lookups[sum] = l
		go k.ask(context.WithoutCancel(ctx), sum, l)
	}
	k.mu.Unlock()
	switch {
	case known != nil && time.Since(known.asked) < keyStale:
		return known.caller, nil
	case l == nil:
		return nil, apierr.LimitReached.New("too many unknown keys are being tried; try again shortly")
	}
	select {
	case <-l.done:
	case <-ctx.Done():
		return nil, apierr.Unavailable.New("the key was not checked in time")
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if known := k.valid[sum]; known != nil {
		return known.caller, nil
	}
	return nil, l.err
}

func (k *keys) ask(ctx context.Context, sum [sha256.Size]byte, l *lookup) {
	ctx, cancel := context.WithTimeout(ctx, lookupDeadline)
	defer cancel()
	caller, err := k.directory.Authenticate(ctx, &fleetv1.AuthenticateRequest{KeySha256: sum[:]})

	k.mu.Lock()
	defer k.mu.Unlock()
	defer close(l.done)
	delete(k.lookups, sum)
	l.err = apierr.Unavailable.New("keys cannot be checked while the scheduler or its database is down; try again")
	switch {
	case err == nil:
		k.valid[sum] = &validKey{caller, time.Now()}
	case apierr.Unauthenticated.Has(err):
		delete(k.valid, sum)
		l.err = err
	default:
		slog.Warn("a key was not checked", "error", err)
		if known := k.valid[sum]; known != nil {
			k.valid[sum] = &validKey{known.caller, time.Now()}
		}
	}
}
