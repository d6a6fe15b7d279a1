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
	"github.com/airlock/airlock/pkg/ports"
)

const (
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
	// onRemoved is told of removed workers, whose identities are withdrawn as keys are.
	onRemoved func(workers []string)
	directory fleetv1.DirectoryServiceClient
	// These hold a token for each question under way.
	askingNew, askingAgain chan struct{}
	// sweepDue holds a token once keys have changed, until they are swept.
	sweepDue chan struct{}

	mu      sync.Mutex
	valid   map[question]*validKey
	lookups map[question]*lookup
	changes keyChanges
}

type validKey struct {
	// life ends when the key is revoked or expires.
	life context.Context
	end  context.CancelFunc
	// calls are those in progress.
	calls atomic.Int32

	// These are guarded by keys.mu.
	answer      *fleetv1.AuthenticateResponse
	asked, used time.Time
	// round is that in which the answer was asked for, and changed the last that a sweep found to concern it.
	round, changed int64
}

type lookup struct {
	round int64
	done  chan struct{}
	err   error
}

func newKeys(directory fleetv1.DirectoryServiceClient) *keys {
	return &keys{
		directory: directory, valid: map[question]*validKey{}, lookups: map[question]*lookup{},
		askingNew: make(chan struct{}, maxAsking), askingAgain: make(chan struct{}, maxAsking),
		sweepDue: make(chan struct{}, 1), changes: keyChanges{last: map[subject]int64{}},
	}
}

func (k *keys) check(ctx context.Context, secret string) (*caller, error) {
	q, port := questionOf(secret)
	k.mu.Lock()
	defer k.mu.Unlock()
	// Changes that come during the call do not count, so that a stream of them cannot hold it up.
	for round := k.changes.round; ; {
		known := k.valid[q]
		if known != nil && known.round >= min(round, k.changes.lastFor(q, known)) {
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
		k.lookups[q] = &lookup{round: k.changes.round, done: make(chan struct{})}
		line := k.askingNew
		if k.valid[q] != nil {
			line = k.askingAgain
		}
		go k.ask(context.WithoutCancel(ctx), q, k.lookups[q], line)
	}
	return k.lookups[q]
}

func (k *keys) ask(ctx context.Context, q question, l *lookup, line chan struct{}) {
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
		known.answer, known.round = answer, l.round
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
