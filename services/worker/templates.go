package worker

import (
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/template"
)

// stored gives nil for a template of our own.
func (w *worker) stored(t *fleetv1.StoredTemplate) (*origin.Stored, error) {
	if t == nil {
		return nil, nil
	}
	version, err := template.Decode(t.Encoded)
	if err != nil {
		return nil, err
	}
	return &origin.Stored{Version: version, Public: snapshot.Public(w.store, t.StoreId)}, nil
}

// publishBase lets other workers start templates that were built on our "base".
func (w *worker) publishBase(p placement, storeID string) *fleetv1.SandboxStatus {
	base, status := w.origins.Base(), absent(p)
	if _, err, _ := w.publishing.Do(storeID, func() (any, error) {
		return nil, snapshot.Public(w.store, storeID).PutDisk(w.life, base.Sum, func() (string, error) { return base.Path, nil })
	}); err != nil {
		status.Problem = apierr.ToProblem(err)
	}
	return status
}

// tidyOrigins holds up no report, since removing a large file takes time.
func (w *worker) tidyOrigins(gone []string) {
	if w.tidying.TryLock() {
		go func() {
			defer w.tidying.Unlock()
			w.origins.Tidy(gone, int64(w.config.cacheMiB)<<20)
		}()
	}
}
