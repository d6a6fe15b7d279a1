package batch

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/limits"
)

type entry = *fleetv1.AppendLogRequest_Entry

// store refuses a batch with a NUL in it, as Postgres does.
type store struct {
	fleetv1.UnimplementedEgressLogServiceServer
	down   atomic.Bool
	calls  atomic.Int32
	stored chan int64
}

func (s *store) AppendLog(_ context.Context, req *fleetv1.AppendLogRequest) (*fleetv1.AppendLogResponse, error) {
	s.calls.Add(1)
	if s.down.Load() {
		return nil, apierr.Unavailable.New("down")
	}
	if slices.ContainsFunc(req.Entries, func(e entry) bool { return e.Entry.Path == "\x00" }) {
		return nil, apierr.Invalid.New("NUL")
	}
	for _, e := range req.Entries {
		s.stored <- e.Sequence
	}
	return &fleetv1.AppendLogResponse{}, nil
}

func newQueue(t *testing.T) (*Queue[entry], *store) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s := &store{stored: make(chan int64, 100_000)}
	server := grpc.NewServer(limits.ServerOptions()...)
	fleetv1.RegisterEgressLogServiceServer(server, s)
	go server.Serve(listener) //nolint:errcheck // It ends with the test.
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return New(Config[entry]{
		Name:  "test",
		Owner: func(e entry) (string, string) { return "", e.SandboxId },
		Store: func(ctx context.Context, entries []entry) error {
			_, err := fleetv1.NewEgressLogServiceClient(conn).AppendLog(ctx, &fleetv1.AppendLogRequest{Entries: entries})
			return err
		},
	}), s
}

func newEntry(sandbox string, sequence int, path string) entry {
	e := &airlockv1.EgressLogEntry{Path: path}
	return &fleetv1.AppendLogRequest_Entry{SandboxId: sandbox, Sequence: int64(sequence), Entry: e}
}

func TestOnlyEntriesThatCanNeverBeStoredAreDropped(t *testing.T) {
	q, s := newQueue(t)
	bad := map[int]string{0: "\x00", 700: "\xff", 701: "\x00", 1500: strings.Repeat("a", limits.RequestBytes)}
	for i := range 2500 {
		if !q.Add(newEntry("a", i, bad[i])) {
			t.Fatalf("no room for entry %d", i)
		}
	}
	if err := q.flush(t.Context()); err != nil {
		t.Fatal(err)
	}
	if len(s.stored) != 2500-len(bad) || q.budget.Held() != 0 || len(q.waiting) != 0 {
		t.Fatalf("%d stored, %d waiting, %d bytes held", len(s.stored), len(q.waiting), q.budget.Held())
	}
	for i := range 2500 {
		if bad[i] == "" && <-s.stored != int64(i) {
			t.Fatalf("entry %d is missing or out of order", i)
		}
	}
}

func TestAnOutageLosesNothingAndOneSandboxCannotFillTheQueue(t *testing.T) {
	q, s := newQueue(t)
	s.down.Store(true)
	path, added := strings.Repeat("a", 8<<10), 0
	for q.Add(newEntry("flood", added, path)) {
		added++
	}
	if held := q.budget.Held(); held > sandboxBytes {
		t.Errorf("one sandbox holds %d bytes", held)
	}
	for i := range 100 {
		if !q.Add(newEntry(fmt.Sprint(i), 0, path)) {
			t.Fatal("another sandbox has no room")
		}
	}
	if err := q.flush(t.Context()); err == nil || s.calls.Load() != 1 {
		t.Fatalf("got %v after %d calls", err, s.calls.Load())
	}
	s.down.Store(false)
	if err := q.flush(t.Context()); err != nil || len(s.stored) != added+100 {
		t.Fatalf("got %v, and %d of %d are stored", err, len(s.stored), added+100)
	}
	if calls := s.calls.Load(); calls > 11 {
		t.Errorf("%d calls: a batch was over the message limit", calls)
	}
}
