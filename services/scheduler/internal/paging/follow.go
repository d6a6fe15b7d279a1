package paging

import (
	"context"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
)

const (
	// followPatience is how long a call that follows a log waits for an entry.
	followPatience = 20 * time.Second
	// followInterval is how often it looks meanwhile.
	followInterval = 200 * time.Millisecond
)

// Follow reads a page of a log. With follow set it waits a while for a first entry,
// and reports whether more may come.
func Follow[Row any](
	ctx context.Context, follow bool, mayGrow func() (bool, error), read func() ([]Row, error),
) (rows []Row, more bool, err error) {
	deadline := time.Now().Add(followPatience)
	for {
		// This is asked first, so that a log that has ended is read whole.
		growing, err := mayGrow()
		if err != nil {
			return nil, false, err
		}
		rows, err := read()
		if err != nil {
			return nil, false, err
		}
		more := follow && growing
		if !more || len(rows) > 0 || time.Now().After(deadline) || !daemon.Sleep(ctx, followInterval) {
			return rows, more, nil
		}
	}
}
