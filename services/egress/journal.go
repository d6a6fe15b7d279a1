package egress

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/batch"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/telemetry"
)

const (
	entriesPerSecond = 100
	entriesBurst     = 2000
	// maxRefusals is how many different ones a command's result can list.
	maxRefusals  = 32
	maxTextBytes = 512
)

// journal is one sandbox's way into the log, and its latest refusals.
type journal struct {
	tenant  string
	sandbox string
	book    *logbook
	limiter *rate.Limiter

	mu       sync.Mutex
	sequence int64
	skipped  int
	refusals []refusal
}

type refusal struct {
	*airlockv1.Refusal
	at time.Time
}

// logbook holds all sandboxes' entries for the scheduler. Traffic goes on without it.
type logbook = batch.Queue[*fleetv1.AppendLogRequest_Entry]

func newLogbook(store fleetv1.EgressLogServiceClient) *logbook {
	return batch.New(batch.Config[*fleetv1.AppendLogRequest_Entry]{
		Name:  "egress",
		Owner: func(e *fleetv1.AppendLogRequest_Entry) (string, string) { return e.Tenant, e.SandboxId },
		Store: func(ctx context.Context, entries []*fleetv1.AppendLogRequest_Entry) error {
			_, err := store.AppendLog(ctx, &fleetv1.AppendLogRequest{Entries: entries})
			return err
		},
	})
}

var countVerdicts = telemetry.Counter("airlock.egress.verdicts", "verdict", "Decisions on lookups, connections and requests")

func newJournal(tenant, sandbox string, book *logbook) *journal {
	return &journal{tenant: tenant, sandbox: sandbox, book: book, limiter: rate.NewLimiter(entriesPerSecond, entriesBurst)}
}

// clip makes a copy, since a slice of a request's head would keep all of that in memory.
func clip(text string) string {
	return strings.ToValidUTF8(strings.Clone(text[:min(len(text), maxTextBytes)]), "?")
}

func (j *journal) refuse(e *airlockv1.EgressLogEntry, v policy.Verdict) {
	e.Verdict, e.Reason = airlockv1.EgressLogEntry_REFUSED, v.Reason
	e.Allow = v.Remedy
	r := refusal{&airlockv1.Refusal{Host: clip(e.Host), Reason: clip(v.Reason), Allow: v.Remedy}, time.Now()}
	j.mu.Lock()
	j.refusals = slices.DeleteFunc(j.refusals, func(old refusal) bool { return old.Host == r.Host && old.Allow == r.Allow })
	j.refusals = append(j.refusals[max(0, len(j.refusals)-maxRefusals+1):], r)
	j.mu.Unlock()
	j.add(e)
}

// record logs a verdict, and the error that may have come of acting on it.
func (j *journal) record(e *airlockv1.EgressLogEntry, v policy.Verdict, err error) {
	if refused, ok := errors.AsType[*outbound.RefusedError](err); ok {
		v = policy.Verdict{Reason: refused.Reason}
	}
	if !v.Allowed {
		j.refuse(e, v)
		return
	}
	if e.Verdict, e.Reason = airlockv1.EgressLogEntry_ALLOWED, v.Reason; err != nil {
		e.Verdict, e.Reason = airlockv1.EgressLogEntry_FAILED, err.Error()
	}
	j.add(e)
}

func (j *journal) add(e *airlockv1.EgressLogEntry) {
	e.Host, e.Method, e.Path, e.Reason = clip(e.Host), clip(e.Method), clip(e.Path), clip(e.Reason)
	countVerdicts(strings.ToLower(e.Verdict.String()), 1)
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.limiter.Allow() && j.put(e) {
		return
	}
	if j.skipped++; j.skipped == 1 {
		time.AfterFunc(time.Second, j.reportSkipped)
	}
}

func (j *journal) reportSkipped() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.put(&airlockv1.EgressLogEntry{Verdict: airlockv1.EgressLogEntry_SKIPPED, Reason: fmt.Sprint(j.skipped, " entries were not kept")}) {
		j.skipped = 0
	} else {
		time.AfterFunc(time.Second, j.reportSkipped)
	}
}

// put numbers entries by the clock, so that a restart carries the order on.
func (j *journal) put(e *airlockv1.EgressLogEntry) bool {
	now := time.Now()
	e.Time, j.sequence = timestamppb.New(now), max(j.sequence+1, now.UnixNano())
	return j.book.Add(&fleetv1.AppendLogRequest_Entry{Tenant: j.tenant, SandboxId: j.sandbox, Sequence: j.sequence,
		Entry: e})
}

func (j *journal) refusalsSince(start time.Time) (since []*airlockv1.Refusal) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, r := range j.refusals {
		if !r.at.Before(start) {
			since = append(since, r.Refusal)
		}
	}
	return since
}
