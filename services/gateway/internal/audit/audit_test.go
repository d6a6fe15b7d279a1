package audit

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// record keeps the first entry with each key, as the scheduler does.
type record struct {
	mu      sync.Mutex
	entries map[entryKey]*airlockv1.AuditEntry
}

func newRecord() *record { return &record{entries: map[entryKey]*airlockv1.AuditEntry{}} }

func (r *record) store(_ context.Context, entries []entry) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range entries {
		if r.entries[keyOf(e)] == nil {
			r.entries[keyOf(e)] = e.Entry
		}
	}
	return nil
}

func (r *record) lines() (lines []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range r.entries {
		lines = append(lines, e.Tenant+" "+e.Target+" "+e.Outcome)
	}
	slices.Sort(lines)
	return lines
}

func down(context.Context, []entry) error { return apierr.Unavailable.New("down") }

func open(t testing.TB, dir string, store Store) *Log {
	l := New(store)
	if err := l.OpenJournal(t.Context(), dir); err != nil {
		t.Fatal(err)
	}
	return l
}

// kill does to a journal what the end of its process would.
func kill(l *Log) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.journal.file.Close()
	l.journal.lock.Close()
	l.journal = nil
}

// stop has a log store what it holds, and end.
func stop(l *Log) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	l.Run(ctx)
}

func call(tenant, target string) *airlockv1.AuditEntry {
	return &airlockv1.AuditEntry{Tenant: tenant, Target: target, Method: "Exec"}
}

func TestEntriesOutliveTheirGateways(t *testing.T) {
	dir, r := t.TempDir(), newRecord()
	first, second, running := open(t, dir, down), open(t, dir, down), open(t, dir, down)
	first.Begin(call("a", "answered"))("answered", "OK")
	first.Begin(call("a", "cut"))
	second.Begin(call("b", ""))("made", "OK")
	running.Begin(call("c", "not adopted"))("not adopted", "OK")
	if _, err := second.journal.file.WriteString("\x00\x00\x01\x00half a record"); err != nil {
		t.Fatal(err)
	}
	kill(first)
	kill(second)
	// Neither another kill nor a stop during an outage loses them.
	kill(open(t, dir, down))
	stop(open(t, dir, down))

	stop(open(t, dir, r.store))
	if got, want := fmt.Sprint(r.lines()), "[a answered OK a cut STARTED b made OK]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	again := newRecord()
	stop(open(t, dir, again.store))
	if len(again.lines()) != 0 {
		t.Errorf("stored again: %s", again.lines())
	}
	kill(running)
}

func TestOneTenantFillsNeitherQueueNorDisk(t *testing.T) {
	r := newRecord()
	l := open(t, t.TempDir(), r.store)
	const calls = 70_000
	target := strings.Repeat("x", 128)
	for range calls {
		l.Begin(call("flood", target))(target, "OK")
	}
	l.Begin(call("quiet", "mine"))("mine", "OK")
	path := l.journal.path
	if info, err := os.Stat(path); err != nil || info.Size() > 32<<20 {
		t.Errorf("the journal: %v, %v", info, err)
	}
	stop(l)
	stop(l) // The first made room for the count of those skipped.
	lines := r.lines()
	skipped := fmt.Sprint("flood ", calls-(len(lines)-2), " SKIPPED")
	if len(lines) < 50_000 || !slices.Contains(lines, "quiet mine OK") || !slices.Contains(lines, skipped) {
		t.Errorf("%d entries, from %q to %q", len(lines), lines[0], lines[len(lines)-1])
	}
}

func TestTheCountOfSkippedCallsOutlivesAKill(t *testing.T) {
	dir, r := t.TempDir(), newRecord()
	l := open(t, dir, down)
	const calls = 10_000
	target := strings.Repeat("x", 4096)
	for range calls {
		l.Begin(call("flood", target))(target, "OK")
	}
	kill(l)
	l = open(t, dir, r.store)
	stop(l)
	stop(l) // The first made room for the count of those skipped.
	counted := 0
	for _, stored := range r.entries {
		e := newEntry()
		e.Entry = stored
		counted += callsIn(e)
	}
	if counted != calls || len(r.entries) >= calls {
		t.Errorf("%d entries stand for %d calls, want fewer that stand for %d", len(r.entries), counted, calls)
	}
}

func TestWithoutAJournalAnswersWaitForTheStore(t *testing.T) {
	for name, breakIt := range map[string]func(*Log){
		"no folder":      kill,
		"a failed write": func(l *Log) { l.journal.file.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRecord()
			l := open(t, t.TempDir(), r.store)
			breakIt(l)
			ctx, cancel := context.WithCancel(t.Context())
			var running sync.WaitGroup
			running.Go(func() { l.Run(ctx) })
			defer running.Wait()
			defer cancel()
			l.Begin(call("a", "x"))("x", "OK")
			if got := fmt.Sprint(r.lines()); got != "[a x OK]" {
				t.Errorf("at the answer the record has %s", got)
			}
		})
	}
}

func TestWithoutAJournalCallsGoOnThroughAnOutage(t *testing.T) {
	l := New(down)
	done := make(chan struct{})
	go func() {
		defer close(done)
		for range 1000 {
			l.Begin(call("a", "x"))("x", "OK")
		}
	}()
	select {
	case <-done:
	case <-time.After(time.Minute):
		t.Fatal("each call waits for the store")
	}
}

func TestALaterFormatIsLeftAlone(t *testing.T) {
	dir := t.TempDir()
	stop(open(t, dir, down))
	path, later := filepath.Join(dir, "1", "journal"), journalPrefix+"2\nentries"
	if err := os.WriteFile(path, []byte(later), 0o600); err != nil {
		t.Fatal(err)
	}
	stop(open(t, dir, down))
	if data, err := os.ReadFile(path); string(data) != later {
		t.Errorf("got %q, %v", data, err)
	}
}

// Whatever follows a whole record, that record is read.
func FuzzParseJournal(f *testing.F) {
	e := New(down).number(call("a", "x"))
	record := (&journal{records: map[entryKey][]byte{}}).keep(e)
	f.Add(record[:len(record)-1])
	f.Add(make([]byte, 100))
	f.Add([]byte("\xff\xff\xff\xff\x00\x00\x00\x00"))
	f.Fuzz(func(t *testing.T, tail []byte) {
		got := map[entryKey]entry{}
		err := parseJournal(slices.Concat([]byte(journalHeader), record, tail), got)
		if err != nil || got[keyOf(e)] == nil {
			t.Fatalf("got %v, %v", got, err)
		}
	})
}
