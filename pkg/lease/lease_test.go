package lease

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestATermEndsWithItsLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		boot := time.Now()
		l := Lease{Clock: func() time.Duration { return time.Since(boot) }}
		want := func(when string, term context.Context, valid bool) {
			t.Helper()
			if synctest.Wait(); (term.Err() == nil) != valid {
				t.Fatalf("%s: the term's state is %v", when, term.Err())
			}
		}
		want("at first", l.Term(), false)
		l.Extend(l.now() + time.Minute)
		first := l.Term()
		time.Sleep(50 * time.Second)
		l.Extend(l.now() + time.Minute)
		l.Extend(l.now()) // A late message.
		time.Sleep(59 * time.Second)
		want("once extended", first, true)
		time.Sleep(time.Second)
		want("at its end", first, false)
		l.Extend(l.now() + time.Second)
		want("after a gap, the old", first, false)
		want("after a gap, the new", l.Term(), true)
		time.Sleep(time.Second)
	})
}
