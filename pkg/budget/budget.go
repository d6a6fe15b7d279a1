// Package budget shares a number of bytes among tenants and their sandboxes.
//
// No tenant may hold more than it leaves free. So one gets half at most, and a
// newcomer finds room even after several others have taken all that they can.
package budget

import (
	"sync"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/telemetry"
)

// smallBytes is the largest request that may use a budget's reserve.
const smallBytes = 32 << 10

var countRefusals = telemetry.Counter("airlock.budget.refusals", "budget", "Requests for bytes that had no room")

// Limits describes a budget.
type Limits struct {
	// Name labels the budget's metric.
	Name string
	// What completes "sandbox X has too much ..." in a refusal, and says what to do.
	What string
	// Total is for everyone together.
	Total int64
	// Sandbox is for each sandbox.
	Sandbox int64
	// Reserve is the end of each share that only small requests may use. It lets an
	// owner whose transfers have filled its share still make the call that ends them.
	Reserve int64
}

// Budget counts the bytes that are held. It allocates nothing and never waits.
type Budget struct {
	limits Limits

	mu    sync.Mutex
	total int64
	held  map[owner]int64
}

type owner struct{ tenant, sandbox string }

// New makes an empty budget.
func New(limits Limits) *Budget {
	// Prometheus sees no rise in a series that starts above zero.
	countRefusals(limits.Name, 0)
	return &Budget{limits: limits, held: map[owner]int64{}}
}

// Held is how many bytes everyone holds together.
func (b *Budget) Held() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.total
}

// Account is one owner's use of a budget. The zero Account has no limit.
type Account struct {
	budget *Budget
	owner
}

// Account names an owner. Without a sandbox, only the tenant's share applies.
// Without a tenant, the sandbox counts as a tenant of its own.
func (b *Budget) Account(tenant, sandbox string) Account { return Account{b, owner{tenant, sandbox}} }

// group is the owner that may hold no more than it leaves free.
func (o owner) group() owner {
	if o.tenant == "" {
		return o
	}
	return owner{tenant: o.tenant}
}

// Take counts n bytes as held, or fails with apierr.LimitReached.
func (a Account) Take(n int64) error {
	b := a.budget
	if b == nil {
		return nil
	}
	needed := n
	if n > smallBytes {
		needed += b.limits.Reserve
	}
	b.mu.Lock()
	sandboxFull := a.sandbox != "" && b.held[a.owner]+needed > b.limits.Sandbox
	groupFull := b.held[a.group()]+needed > b.limits.Total-b.total-needed
	if !sandboxFull && !groupFull {
		a.add(n)
		b.mu.Unlock()
		return nil
	}
	b.mu.Unlock()

	countRefusals(b.limits.Name, 1)
	if sandboxFull || a.tenant == "" {
		return apierr.LimitReached.New("the sandbox has too much %s", b.limits.What)
	}
	return apierr.LimitReached.New("the tenant has too much %s", b.limits.What)
}

// Release gives back bytes that Take counted.
func (a Account) Release(n int64) {
	if a.budget == nil {
		return
	}
	a.budget.mu.Lock()
	defer a.budget.mu.Unlock()
	a.add(-n)
}

// add needs budget.mu.
func (a Account) add(n int64) {
	a.budget.total += n
	a.budget.addTo(a.owner, n)
	if group := a.group(); group != a.owner {
		a.budget.addTo(group, n)
	}
}

func (b *Budget) addTo(o owner, n int64) {
	b.held[o] += n
	if b.held[o] == 0 {
		delete(b.held, o)
	}
}
