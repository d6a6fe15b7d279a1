// Package audit gets a gateway's audit entries into the record, even if the gateway is
// killed. Each entry is written to a local journal at once, and stored in the background.
// So calls neither wait for the database nor stop while it is down.
package audit

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/batch"
)

const (
	// startAfter is how long a call lasts before its start is stored as an entry of its own.
	startAfter = time.Second
	// storePatience is how long an answer waits for the store when there is no journal.
	storePatience = time.Second
	// skippedOutcome marks an entry whose target is a count of entries that were not kept.
	skippedOutcome = "SKIPPED"
)

type entry = *fleetv1.AppendAuditRequest_Entry

func newEntry() entry { return new(fleetv1.AppendAuditRequest_Entry) }

// Store puts entries into the record, as batch.Config.Store.
type Store func(context.Context, []*fleetv1.AppendAuditRequest_Entry) error

// Log is one gateway's way into the audit log.
type Log struct {
	queue   *batch.Queue[entry]
	gateway int64
	// storeDown is set from a failure of the store until its next success.
	storeDown atomic.Bool

	mu sync.Mutex
	// journal is nil if its folder cannot be used.
	journal  *journal
	sequence int64
	// skipped has the note that counts a tenant's entries that found no room in the queue.
	skipped map[string]entry
	// waiters are closed when their entry has left the queue.
	waiters map[entryKey]chan struct{}
}

// New makes a log with no journal.
func New(store Store) *Log {
	l := &Log{gateway: rand.Int64(), skipped: map[string]entry{}, waiters: map[entryKey]chan struct{}{}}
	l.queue = batch.New(batch.Config[entry]{
		Name:  "audit",
		Owner: func(e entry) (string, string) { return e.Entry.GetTenant(), "" },
		Done:  l.done,
		Store: func(ctx context.Context, entries []entry) error {
			err := store(ctx, entries)
			l.storeDown.Store(err != nil)
			return err
		},
	})
	return l
}

// OpenJournal keeps entries in dir from now on, and queues those that earlier gateways left there.
func (l *Log) OpenJournal(ctx context.Context, dir string) error {
	j, left, err := openJournal(ctx, dir)
	if err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.journal = j
	for _, e := range left {
		l.enqueue(e)
	}
	return nil
}

// Run stores entries until ctx ends.
func (l *Log) Run(ctx context.Context) {
	l.queue.Run(ctx)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.journal == nil {
		return
	}
	if err := l.journal.close(); err != nil {
		slog.Warn("the audit journal was not closed cleanly", "error", err)
	}
	l.journal = nil
}

// Begin journals a call as STARTED before it can have any effect. A call that ends soon
// replaces that entry. The caller must call end before it answers.
func (l *Log) Begin(call *airlockv1.AuditEntry) (end func(target, outcome string)) {
	with := func(target, outcome string) *airlockv1.AuditEntry {
		e := proto.CloneOf(call)
		e.Target, e.Outcome = target, outcome
		return e
	}
	l.mu.Lock()
	started := l.number(with(call.Target, "STARTED"))
	l.write(started)
	l.mu.Unlock()
	lasting := time.AfterFunc(startAfter, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.enqueue(started)
	})

	return func(target, outcome string) {
		if !lasting.Stop() {
			l.Add(with(target, outcome))
			return
		}
		replacement := newEntry()
		replacement.Sequence, replacement.Gateway = started.Sequence, started.Gateway
		replacement.Entry = with(target, outcome)
		l.commit(replacement)
	}
}

// Add logs a call that was not begun with Begin.
func (l *Log) Add(call *airlockv1.AuditEntry) {
	l.mu.Lock()
	e := l.number(call)
	l.mu.Unlock()
	l.commit(e)
}

// commit returns once an entry would outlive this process. Without a journal it waits
// briefly for the store, unless that is known to be down.
func (l *Log) commit(e entry) {
	l.mu.Lock()
	journaled := l.write(e)
	queued := l.enqueue(e)
	if journaled || !queued || l.storeDown.Load() {
		l.mu.Unlock()
		return
	}
	stored := make(chan struct{})
	l.waiters[keyOf(e)] = stored
	l.mu.Unlock()
	select {
	case <-stored:
	case <-time.After(storePatience):
		l.storeDown.Store(true)
	}
}

// number needs l.mu. It goes by the clock, so that the entries of all gateways sort together.
func (l *Log) number(call *airlockv1.AuditEntry) entry {
	l.sequence = max(l.sequence+1, time.Now().UnixMicro())
	return &fleetv1.AppendAuditRequest_Entry{Sequence: l.sequence, Gateway: l.gateway, Entry: call}
}

// write needs l.mu. It reports whether the entry is in the journal.
func (l *Log) write(e entry) bool { return l.journal != nil && l.journal.append(e) }

// enqueue needs l.mu. It reports whether the tenant's share of the queue had room.
func (l *Log) enqueue(e entry) bool {
	if l.queue.Add(e) {
		return true
	}
	l.skip(e)
	return false
}

// skip needs l.mu. It puts a count in an entry's place, in the journal too.
func (l *Log) skip(e entry) {
	tenant := e.Entry.GetTenant()
	note := l.skipped[tenant]
	if note == nil {
		note = l.number(&airlockv1.AuditEntry{Time: timestamppb.Now(), Tenant: tenant, Outcome: skippedOutcome})
		l.skipped[tenant] = note
	}
	note.Entry.Target = strconv.Itoa(callsIn(note) + callsIn(e))
	if l.journal == nil {
		return
	}
	l.journal.withdraw(e)
	// A torn journal waits for the store: to rewrite it for each call would hold up every tenant.
	if l.journal.append(note) {
		l.journal.compact()
	}
}

// callsIn is how many calls an entry stands for.
func callsIn(e entry) int {
	if e.Entry.GetOutcome() != skippedOutcome {
		return 1
	}
	n, _ := strconv.Atoi(e.Entry.Target) // A new note has no count yet.
	return n
}

// done forgets entries that have left the queue, and uses the room to report those that had none.
func (l *Log) done(entries []entry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range entries {
		if stored := l.waiters[keyOf(e)]; stored != nil {
			close(stored)
			delete(l.waiters, keyOf(e))
		}
		if l.journal != nil {
			l.journal.forget(e)
		}
	}
	for tenant, note := range l.skipped {
		if l.queue.Add(note) {
			delete(l.skipped, tenant)
		}
	}
	if l.journal != nil {
		l.journal.compact()
	}
}
