package gateway

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/ports"
)

const (
	// epochInterval is how soon a revocation through another gateway takes effect here.
	epochInterval = time.Second
	// A key in use is checked again in the background after keyRefresh.
	keyRefresh = time.Minute
	keyUnused  = 24 * time.Hour
	// lookupDeadline bounds a question to the scheduler, which may be restarting.
	lookupDeadline = 15 * time.Second
	// These keep a flood of made-up keys away from the database. Keys that were valid
	// wait in a line of their own.
	maxKeyLookups = 4096
	maxAsking     = 16
)

// question is a key's hash, or else a sandbox that may have public ports.
type question struct {
	sum     [sha256.Size]byte
	sandbox string
}

// publicMark starts what stands for a key in a visit to a public port. No one outside can
// send it, so such a port is open to HTTP alone.
var publicMark = rand.Text()

func publicKey(sandbox string, port int32) string { return fmt.Sprint(publicMark, port, "-", sandbox) }

func questionOf(secret string) (_ question, port int32) {
	if len(secret) > len(publicMark) && subtle.ConstantTimeCompare([]byte(secret[:len(publicMark)]), []byte(publicMark)) == 1 {
		number, sandbox, _ := strings.Cut(secret[len(publicMark):], "-")
		port, _ = ports.Parse(number) // We wrote it.
		return question{sandbox: sandbox}, port
	}
	return question{sum: sha256.Sum256([]byte(secret))}, 0
}

// keys remembers the keys that were valid, so that no command waits for the database.
// While the scheduler cannot say that any has changed they stay so, and commands go on.
type keys struct {
	directory fleetv1.DirectoryServiceClient
	// These hold a token for each question under way.
	askingNew, askingAgain chan struct{}

	mu      sync.Mutex
	valid   map[question]*validKey
	lookups map[question]*lookup
	// round grows whenever the scheduler's epoch is seen to change.
	epoch, round int64
}

type validKey struct {
	// life ends when the key is revoked or expires.
	life context.Context
	end  context.CancelFunc
	// calls are those in progress.
	calls atomic.Int32

	// These are guarded by keys.mu.
	answer      *fleetv1.AuthenticateResponse
	round       int64
	asked, used time.Time
}

type lookup struct {
	done chan struct{}
	err  error
}

func newKeys(directory fleetv1.DirectoryServiceClient) *keys {
	return &keys{
		directory: directory, valid: map[question]*validKey{}, lookups: map[question]*lookup{},
		askingNew: make(chan struct{}, maxAsking), askingAgain: make(chan struct{}, maxAsking),
	}
}

func (k *keys) check(ctx context.Context, secret string) (*caller, error) {
	q, port := questionOf(secret)
	k.mu.Lock()
	defer k.mu.Unlock()
	for round := k.round; ; {
		known := k.valid[q]
		if known != nil && known.round >= round {
			if q.sandbox != "" && !ports.Among(known.answer.PublicPorts, port) {
				return nil, apierr.Unauthenticated.New("that port is not public")
			}
			return k.use(ctx, q, known, secret)
		}
		if known == nil && k.lookups[q] == nil && len(k.lookups) >= maxKeyLookups {
			return nil, apierr.LimitReached.New("too many unknown keys are being tried; try again shortly")
		}
		l := k.lookUp(ctx, q)
		k.mu.Unlock()
		err := l.await(ctx)
		if k.mu.Lock(); err != nil {
			return nil, err
		}
	}
}

// use needs k.mu.
func (k *keys) use(ctx context.Context, q question, known *validKey, secret string) (*caller, error) {
	if end := known.answer.ExpireTime; end != nil && !time.Now().Before(end.AsTime()) {
		return nil, apierr.Unauthenticated.New("the key or token expired at %s", end.AsTime().Format(time.RFC3339))
	}
	if known.used = time.Now(); time.Since(known.asked) > keyRefresh {
		k.lookUp(ctx, q)
	}
	return &caller{known.answer, known, secret}, nil
}

func (l *lookup) await(ctx context.Context) error {
	select {
	case <-l.done:
		return l.err
	case <-ctx.Done():
		return apierr.Unavailable.New("the key was not checked in time")
	}
}

// lookUp begins a question, or joins one. It needs k.mu.
func (k *keys) lookUp(ctx context.Context, q question) *lookup {
	if k.lookups[q] == nil {
		k.lookups[q] = &lookup{done: make(chan struct{})}
		line := k.askingNew
		if k.valid[q] != nil {
			line = k.askingAgain
		}
		go k.ask(context.WithoutCancel(ctx), q, k.lookups[q], k.round, line)
	}
	return k.lookups[q]
}

func (k *keys) ask(ctx context.Context, q question, l *lookup, round int64, line chan struct{}) {
	ctx, cancel := context.WithTimeout(ctx, lookupDeadline)
	defer cancel()
	line <- struct{}{}
	answer, err := k.directory.Authenticate(ctx, &fleetv1.AuthenticateRequest{KeySha256: q.sum[:], PublicSandboxId: q.sandbox})
	<-line
	k.mu.Lock()
	defer k.mu.Unlock()
	defer close(l.done)
	delete(k.lookups, q)
	known := k.valid[q]
	switch {
	case err == nil:
		if known != nil && slices.ContainsFunc(known.answer.PublicPorts, func(old string) bool { return !slices.Contains(answer.PublicPorts, old) }) {
			known.end()
			known = nil
		}
		if known == nil {
			known = newValidKey(answer)
			k.valid[q] = known
		}
		known.answer, known.round = answer, round
	case apierr.Unauthenticated.Has(err):
		if l.err = err; known != nil {
			known.end()
			delete(k.valid, q)
		}
	default:
		slog.Warn("a key was not checked", "error", err)
		l.err = apierr.Unavailable.New("keys cannot be checked while the scheduler or its database is down; try again")
	}
	if known != nil {
		known.asked = time.Now()
	}
}

func newValidKey(answer *fleetv1.AuthenticateResponse) *validKey {
	key := &validKey{used: time.Now()}
	if answer.ExpireTime != nil {
		key.life, key.end = context.WithDeadline(context.Background(), answer.ExpireTime.AsTime())
	} else {
		key.life, key.end = context.WithCancel(context.Background())
	}
	return key
}

// catchUp learns whether any key has changed. If so, each is checked before its next use.
func (k *keys) catchUp(ctx context.Context) error {
	asking, cancel := context.WithTimeout(ctx, lookupDeadline)
	defer cancel()
	resp, err := k.directory.GetKeyEpoch(asking, &fleetv1.GetKeyEpochRequest{})
	if err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if resp.Epoch != k.epoch {
		k.epoch, k.round = resp.Epoch, k.round+1
	}
	for q, key := range k.valid {
		switch idle := key.calls.Load() == 0; {
		case idle && time.Since(key.used) > keyUnused, idle && q.sandbox != "" && time.Since(key.used) > keyRefresh,
			key.life.Err() != nil && time.Since(key.used) > keyRefresh:
			key.end()
			delete(k.valid, q)
		// Idle ones too, as there is room, so that they still serve in an outage.
		case key.round < k.round && (!idle || len(k.lookups) < maxKeyLookups/2):
			k.lookUp(ctx, q)
		}
	}
	return nil
}

func (k *keys) keepUp(ctx context.Context) {
	for ; ctx.Err() == nil; daemon.Sleep(ctx, epochInterval) {
		_ = k.catchUp(ctx) // Calls that need the scheduler report its absence.
	}
}
