package gateway

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
)

// Calls in progress. Operators' are not held to the first, so that they can act on a flood.
const (
	maxCalls       = 20_000
	maxTenantCalls = maxCalls / 2
	maxTokenCalls  = 1024
	// Visitors must leave a sandbox's owner room for calls, and tokens a tenant's keys.
	maxVisitorCalls   = 256
	maxCallsForTokens = maxTenantCalls / 2
	// Keyless visitors have a count apart from their tenant's, and are the first that a busy gateway refuses.
	maxTenantVisitorCalls = maxCalls / 4
	maxCallsForVisitors   = maxCalls * 3 / 4
)

// visitsPerSecond is for all the keyless visitors of one sandbox. A page may load hundreds of files at once.
const visitsPerSecond = 1000

// errBusy is all that a visitor learns of any limit.
var errBusy = apierr.LimitReached.New("the sandbox has too many visitors; try again shortly")

// shares keeps each tenant to its part of this gateway.
type shares struct {
	calls atomic.Int32

	mu      sync.Mutex
	tenants map[string]*share
	// visits has the rate of each sandbox's visitors, for as long as their key is cached.
	visits map[*validKey]*rate.Limiter
}

type share struct {
	calls, visitorCalls atomic.Int32
	// Tokens pass both limiters, so that they cannot crowd out the keys that could revoke them.
	all, tokens *rate.Limiter
}

func (s *shares) of(c *caller) (own *share, limiters []*rate.Limiter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if own = s.tenants[c.Tenant]; own == nil {
		own = new(share)
		s.tenants[c.Tenant] = own
	}
	if c.isVisitor() {
		return own, []*rate.Limiter{s.visitRate(c.key)}
	}
	perSecond := int(c.RequestsPerSecond)
	if perSecond == 0 {
		return own, nil
	}
	if own.all == nil || own.all.Burst() != perSecond {
		own.all, own.tokens = rate.NewLimiter(rate.Limit(perSecond), perSecond), rate.NewLimiter(rate.Limit(perSecond)/2, max(1, perSecond/2))
	}
	if c.SandboxId != "" {
		return own, []*rate.Limiter{own.tokens, own.all}
	}
	return own, []*rate.Limiter{own.all}
}

// visitRate needs s.mu.
func (s *shares) visitRate(key *validKey) *rate.Limiter {
	if s.visits == nil {
		s.visits = map[*validKey]*rate.Limiter{}
	}
	if s.visits[key] == nil {
		s.visits[key] = rate.NewLimiter(visitsPerSecond, visitsPerSecond)
		context.AfterFunc(key.life, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.visits, key)
		})
	}
	return s.visits[key]
}

// admitVisitor takes nothing from the tenant's rate or calls, and leaves a quarter of the gateway to keys.
func (s *shares) admitVisitor(c *caller, own *share, visits *rate.Limiter) (end func(), err error) {
	if !visits.Allow() {
		return nil, errBusy
	}
	end = func() {
		s.calls.Add(-1)
		own.visitorCalls.Add(-1)
		c.key.calls.Add(-1)
	}
	all, tenants, sandboxes := s.calls.Add(1), own.visitorCalls.Add(1), c.key.calls.Add(1)
	if sandboxes > maxVisitorCalls || tenants > maxTenantVisitorCalls || all > maxCallsForVisitors {
		end()
		return nil, errBusy
	}
	return end, nil
}

// admit counts a call until end. One that is a little too early waits its turn, since
// a user's one action is often several calls.
func (s *shares) admit(ctx context.Context, c *caller) (end func(), err error) {
	own, limiters := s.of(c)
	if c.isVisitor() {
		return s.admitVisitor(c, own, limiters[0])
	}
	for _, limiter := range limiters {
		turn := limiter.Reserve()
		if turn.Delay() > time.Second {
			turn.Cancel()
			return nil, apierr.RateLimited.New("tenant %s may make %d requests a second; try again shortly", c.Tenant, c.RequestsPerSecond)
		}
		daemon.Sleep(ctx, turn.Delay())
	}
	end = func() {
		s.calls.Add(-1)
		own.calls.Add(-1)
		c.key.calls.Add(-1)
	}
	all, tenants, keys := s.calls.Add(1), own.calls.Add(1), c.key.calls.Add(1)
	switch {
	case strings.Contains(c.SandboxId, ":") && keys > maxVisitorCalls:
		err = apierr.LimitReached.New("the sandbox's ports have %d connections from this token; let some end",
			maxVisitorCalls)
	case c.SandboxId != "" && tenants > maxCallsForTokens:
		err = apierr.LimitReached.New("tenant %s has %d calls in progress at this gateway, which leaves none for tokens", c.Tenant, maxCallsForTokens)
	case c.SandboxId != "" && keys > maxTokenCalls:
		err = apierr.LimitReached.New("this token has %d calls in progress; let some finish", maxTokenCalls)
	case tenants > maxTenantCalls && (!c.Operator || keys > maxTenantCalls):
		err = apierr.LimitReached.New("tenant %s has %d calls in progress at this gateway; let some finish", c.Tenant, maxTenantCalls)
	case all > maxCalls && !c.Operator:
		err = apierr.LimitReached.New("the gateway has %d calls in progress; try again shortly", maxCalls)
	default:
		return end, nil
	}
	end()
	return nil, err
}
