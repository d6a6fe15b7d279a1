package budget

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/apierr"
)

const mib = 1 << 20

// fill takes a MiB at a time, and returns how many it got and the refusal.
func fill(a Account) (int, error) {
	for n := 0; ; n++ {
		if err := a.Take(mib); err != nil {
			return n, err
		}
	}
}

func TestShares(t *testing.T) {
	b := New(Limits{What: "data", Total: 64 * mib, Sandbox: 20 * mib})
	for _, step := range []struct {
		tenant, sandbox string
		want            int
		full            string
	}{
		{"a", "1", 20, "the sandbox"},
		{"a", "2", 12, "the tenant"},
		{"a", "", 0, "the tenant"},
		{"b", "1", 16, "the tenant"},
		{"", "3", 8, "the sandbox"},
		{"", "4", 4, "the sandbox"},
	} {
		got, err := fill(b.Account(step.tenant, step.sandbox))
		if got != step.want || !apierr.LimitReached.Has(err) || !strings.HasPrefix(apierr.Message(err), step.full) {
			t.Errorf("%+v: got %d MiB and %v", step, got, err)
		}
	}
}

func TestReserveIsForSmallRequests(t *testing.T) {
	a := New(Limits{Total: 64 * mib, Sandbox: 8 * mib, Reserve: mib}).Account("a", "1")
	if got, _ := fill(a); got != 7 {
		t.Errorf("large requests got %d MiB, want 7", got)
	}
	if err := a.Take(smallBytes); err != nil {
		t.Error(err)
	}
}

func TestAllThatIsReleasedIsForgotten(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	b := New(Limits{Total: 64 * mib, Sandbox: 8 * mib})
	var releases []func()
	for range 2000 {
		a := b.Account(strings.Repeat("t", random.IntN(9)), fmt.Sprint(random.IntN(5)))
		n := random.Int64N(mib)
		if a.Take(n) == nil {
			releases = append(releases, func() { a.Release(n) })
		}
	}
	if held := b.Held(); held < 32*mib || held > 64*mib {
		t.Fatalf("%d bytes are held", held)
	}
	for _, release := range releases {
		release()
	}
	if b.Held() != 0 || len(b.held) != 0 {
		t.Errorf("%d bytes of %d owners are left", b.Held(), len(b.held))
	}
}
