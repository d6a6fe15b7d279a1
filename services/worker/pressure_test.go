package worker

import (
	"testing"
	"testing/synctest"
	"time"
)

// throttledVM stands still between two times.
type throttledVM struct {
	VM
	from, until time.Time
}

func (v throttledVM) ThrottledSince() time.Time {
	if now := time.Now(); now.Before(v.from) || now.After(v.until) {
		return time.Time{}
	}
	return v.from
}

func TestAGuestIsNotBlamedForTheTimeThatItStoodStill(t *testing.T) {
	const patience, throttle = 10 * time.Second, time.Hour
	for evicted, want := range map[bool]time.Duration{false: patience + throttle, true: patience + throttlePatience} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			s := &sandbox{overcommitted: true, vm: throttledVM{from: began.Add(time.Second), until: began.Add(time.Second + throttle)}}
			if evicted {
				s.evictAsked.Store(&began)
			}
			ctx, cancel := s.withPatience(t.Context(), patience)
			defer cancel()
			<-ctx.Done()
			if waited := time.Since(began).Round(time.Second); waited != want {
				t.Errorf("evicted %v: it waited %s, want %s", evicted, waited, want)
			}
		})
	}
}
