package scheduler

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	keptLogEntries = 20_000
	followPatience = 20 * time.Second
	followInterval = 200 * time.Millisecond
	// lastEntriesDelay is how long after a deletion its last entries may come.
	lastEntriesDelay = 2 * time.Second
)

func (s *scheduler) AppendLog(ctx context.Context, req *fleetv1.AppendLogRequest) (*fleetv1.AppendLogResponse, error) {
	p := db.EgressLogAppendParams{Worker: mtls.NameOf(mtls.Peer(ctx))}
	for _, e := range req.Entries {
		entry, err := proto.Marshal(e.Entry)
		if err != nil || entry == nil || !idForm.MatchString(e.SandboxId) {
			continue
		}
		p.SandboxIds, p.Sequences, p.Entries = append(p.SandboxIds, e.SandboxId), append(p.Sequences, e.Sequence), append(p.Entries, entry)
		defer s.logged.Store(e.SandboxId, true)
	}
	return &fleetv1.AppendLogResponse{}, s.db.EgressLogAppend(ctx, p)
}

func (s *scheduler) trimLogs(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	for id := range s.logged.Range {
		s.logged.Delete(id)
		if err := s.db.EgressLogTrim(ctx, db.EgressLogTrimParams{SandboxID: id.(string), Kept: keptLogEntries}); err != nil {
			return err
		}
	}
	return nil
}

func (s *scheduler) ListEgressLog(ctx context.Context, req *airlockv1.ListEgressLogRequest) (*airlockv1.ListEgressLogResponse, error) {
	after, err := parsePageToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	size := min(cmp.Or(req.PageSize, maxPageSize), maxPageSize)
	for deadline := time.Now().Add(followPatience); ; {
		more, err := s.mayLogMore(ctx, req.SandboxId)
		if err != nil {
			return nil, err
		}
		rows, err := s.db.EgressLogList(ctx, db.EgressLogListParams{SandboxID: req.SandboxId, After: after, PageSize: size})
		if err != nil {
			return nil, err
		}
		if more = more && req.Follow; more && len(rows) == 0 && time.Now().Before(deadline) && daemon.Sleep(ctx, followInterval) {
			continue
		}
		resp := new(airlockv1.ListEgressLogResponse)
		for _, row := range rows {
			entry := new(airlockv1.EgressLogEntry)
			if err := proto.Unmarshal(row.Entry, entry); err != nil {
				return nil, err
			}
			resp.Entries, after = append(resp.Entries, entry), row.Sequence
		}
		if more || len(rows) == int(size) {
			resp.NextPageToken = strconv.FormatInt(after, 10)
		}
		return resp, nil
	}
}

// mayLogMore also checks that the sandbox is, or was, the caller's.
func (s *scheduler) mayLogMore(ctx context.Context, id string) (bool, error) {
	row, err := find(ctx, id, s.db.SandboxGet)
	if row.State == db.SandboxStateDeleted {
		return time.Since(*row.DeleteTime) < lastEntriesDelay, nil
	}
	return row.State != db.SandboxStateFailed, err
}
