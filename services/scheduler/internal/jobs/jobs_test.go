package jobs

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
)

func TestAPanicEndsOnlyItsOwnWork(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := NewRunner(t.Context())
		_, err := Start(t.Context(), r, "job", func(context.Context) (int, error) { panic("a bug") }).Wait(t.Context())
		if !apierr.Internal.Has(err) {
			t.Errorf("a job that panics: got %v, want INTERNAL", err)
		}
		var runs atomic.Int32
		r.Every(time.Second, "chore", func(context.Context) error {
			runs.Add(1)
			panic("a bug")
		})
		time.Sleep(2500 * time.Millisecond)
		if runs.Load() != 3 {
			t.Errorf("a chore that panics ran %d times in 2.5 s, want 3", runs.Load())
		}
	})
}

func TestAJobOutlastsItsCallerAndIsJoined(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := NewRunner(t.Context())
		runs := 0
		slow := func(ctx context.Context) (int, error) {
			runs++
			time.Sleep(time.Minute)
			return runs, ctx.Err()
		}
		impatient, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := Start(impatient, r, "job", slow).Wait(impatient); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the first caller got %v, want its own deadline", err)
		}
		if got, err := Start(t.Context(), r, "job", slow).Wait(t.Context()); got != 1 || err != nil {
			t.Errorf("the second caller got run %d and %v, want the first run's result", got, err)
		}
	})
}
