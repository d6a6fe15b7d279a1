package gateway

import (
	"context"
	"maps"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
)

const (
	// epochInterval is how soon a revocation through another gateway takes effect here.
	epochInterval = time.Second
	// minSweepGap keeps a stream of revocations from having all keys gone through for each.
	minSweepGap = 100 * time.Millisecond
)

// subject is what one change was of. One field is set.
type subject struct{ keyID, tenant, sandbox string }

// anyMaker stands for the maker of a token, where a scheduler has not named it. Every revocation changes it.
var anyMaker = subject{keyID: "*"}

// keyChanges is what the scheduler has said of changes to its earlier answers.
type keyChanges struct {
	// epoch is the scheduler's, and round grows whenever that is seen to change.
	epoch, round int64
	// lastOfAll is the last round in which anything may have changed.
	lastOfAll int64
	// last has each subject's last round, until a sweep has passed it on to the keys concerned.
	last map[subject]int64
}

func (c *keyChanges) note(resp *fleetv1.GetKeyEpochResponse) {
	c.epoch = resp.Epoch
	c.round++
	if resp.Changes == nil {
		c.lastOfAll = c.round
		return
	}
	for _, id := range resp.Changes.KeyIds {
		c.last[subject{keyID: id}] = c.round
		c.last[anyMaker] = c.round
	}
	for _, tenant := range resp.Changes.Tenants {
		c.last[subject{tenant: tenant}] = c.round
	}
	for _, id := range resp.Changes.SandboxIds {
		c.last[subject{sandbox: id}] = c.round
	}
}

// lastFor is the last round that concerned a key. An answer that was asked for before then is stale.
func (c *keyChanges) lastFor(q question, key *validKey) int64 {
	last := max(key.changed, c.lastOfAll, c.last[subject{tenant: key.answer.Tenant}])
	if q.sandbox != "" {
		return max(last, c.last[subject{sandbox: q.sandbox}])
	}
	maker := subject{keyID: key.answer.MakerId}
	if key.answer.SandboxId != "" && key.answer.MakerId == "" {
		maker = anyMaker
	}
	return max(last, c.last[subject{keyID: key.answer.KeyId}], c.last[maker])
}

// catchUp learns which keys have changed. Each of those is checked before its next use.
func (k *keys) catchUp(ctx context.Context) error {
	k.mu.Lock()
	since := k.changes.epoch
	k.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, lookupDeadline)
	defer cancel()
	resp, err := k.directory.GetKeyEpoch(ctx, &fleetv1.GetKeyEpochRequest{Since: since})
	if err != nil {
		return err
	}
	if len(resp.RemovedWorkers) > 0 {
		k.onRemoved(resp.RemovedWorkers)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if resp.Epoch == since || resp.Epoch == k.changes.epoch {
		return nil
	}
	k.changes.note(resp)
	select {
	case k.sweepDue <- struct{}{}:
	default:
	}
	return nil
}

// sweep forgets the keys that are out of use, and checks those that have changed, which
// ends the calls of any that was revoked.
func (k *keys) sweep(ctx context.Context) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for q, key := range k.valid {
		key.changed = k.changes.lastFor(q, key)
		idle := key.calls.Load() == 0
		unused := time.Since(key.used)
		switch {
		case idle && unused > keyUnused,
			idle && q.sandbox != "" && unused > keyRefresh,
			key.life.Err() != nil && unused > keyRefresh:
			key.end()
			delete(k.valid, q)
		// Idle ones too, as there is room, so that they still serve in an outage.
		case key.round < key.changed && (!idle || len(k.lookups) < maxKeyLookups/2):
			k.lookUp(ctx, q)
		}
	}
	// An answer that is on its way may be older than a change, and only then says whose key it is.
	oldest := k.changes.round
	for _, l := range k.lookups {
		oldest = min(oldest, l.round)
	}
	maps.DeleteFunc(k.changes.last, func(_ subject, round int64) bool { return round <= oldest })
}

func (k *keys) keepUp(ctx context.Context) {
	for ctx.Err() == nil {
		// Without the scheduler nothing is forgotten. The calls that need it report its absence.
		if k.catchUp(ctx) == nil {
			k.sweep(ctx)
		}
		daemon.Sleep(ctx, minSweepGap)
		select {
		case <-k.sweepDue:
		case <-time.After(epochInterval - minSweepGap):
		case <-ctx.Done():
		}
	}
}
