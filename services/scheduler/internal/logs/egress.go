package logs

import (
	"cmp"
	"context"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

const (
	keptEgressEntries = 20_000
	// lastEntriesDelay is how long after a deletion a sandbox's last entries may come.
	lastEntriesDelay = 2 * time.Second
)

// Egress takes egress gateways' entries, and lists them.
type Egress struct {
	fleetv1.UnsafeEgressLogServiceServer
	DB *database.DB

	// grown holds the ids of the sandboxes whose logs have grown since they were last trimmed.
	grown sync.Map
}

// AppendLog implements the egress gateways' call.
func (e *Egress) AppendLog(ctx context.Context, req *fleetv1.AppendLogRequest) (*fleetv1.AppendLogResponse, error) {
	p := db.EgressLogAppendParams{Worker: mtls.NameOf(mtls.Peer(ctx))}
	for _, item := range req.Entries {
		entry, err := proto.Marshal(item.Entry)
		if err != nil || entry == nil || !sandboxes.IsID(item.SandboxId) {
			continue
		}
		p.SandboxIds = append(p.SandboxIds, item.SandboxId)
		p.Sequences = append(p.Sequences, item.Sequence)
		p.Entries = append(p.Entries, entry)
	}
	if err := e.DB.EgressLogAppend(ctx, p); err != nil {
		return nil, refuseForGood(err)
	}
	for _, id := range p.SandboxIds {
		e.grown.Store(id, true)
	}
	return &fleetv1.AppendLogResponse{}, nil
}

// Trim drops the oldest entries of the logs that have grown too long.
func (e *Egress) Trim(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, database.QueryDeadline)
	defer cancel()
	for id := range e.grown.Range {
		e.grown.Delete(id)
		if err := e.DB.EgressLogTrim(ctx, db.EgressLogTrimParams{SandboxID: id.(string),
			Kept: keptEgressEntries}); err != nil {
			return err
		}
	}
	return nil
}

// ListEgressLog implements the API's call.
func (e *Egress) ListEgressLog(
	ctx context.Context, req *airlockv1.ListEgressLogRequest,
) (*airlockv1.ListEgressLogResponse, error) {
	after, err := paging.ParseToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	size := paging.Size(cmp.Or(req.PageSize, paging.MaxSize))
	rows, more, err := paging.Follow(ctx, req.Follow,
		func() (bool, error) { return e.mayGrow(ctx, req.SandboxId) },
		func() ([]db.EgressLogListRow, error) {
			return e.DB.EgressLogList(ctx, db.EgressLogListParams{SandboxID: req.SandboxId, After: after, PageSize: size})
		})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListEgressLogResponse)
	for _, row := range rows {
		entry := new(airlockv1.EgressLogEntry)
		if err := proto.Unmarshal(row.Entry, entry); err != nil {
			return nil, err
		}
		resp.Entries = append(resp.Entries, entry)
		after = row.Sequence
	}
	if more || len(rows) == int(size) {
		resp.NextPageToken = paging.Token(after)
	}
	return resp, nil
}

// mayGrow also checks that the sandbox is, or was, the caller's.
func (e *Egress) mayGrow(ctx context.Context, id string) (bool, error) {
	row, err := sandboxes.Find(ctx, e.DB.Queries, id)
	if row.State == lifecycle.Deleted {
		return time.Since(*row.DeleteTime) < lastEntriesDelay, nil
	}
	return row.State != lifecycle.Failed, err
}
