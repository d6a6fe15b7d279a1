package scheduler

import (
	"context"
	"crypto/sha256"
	"encoding/base32"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"strings"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const maxLabels = 64

// ForkSandbox is one snapshot and a create for each child. The children's ids
// follow from the snapshot's, so a retry finds those that were made.
func (s *scheduler) ForkSandbox(ctx context.Context, req *airlockv1.ForkSandboxRequest) (*airlockv1.ForkSandboxResponse, error) {
	ticket, parent, err := s.begin(ctx, req, req.Id, func(c *change, _ []string) (*fleetv1.Ticket, error) {
		if c.CaptureID != nil {
			return nil, errBusy
		}
		if _, err := inherit(ctx, c.Sandbox, c.Env, req); err != nil {
			return nil, err
		}
		return c.beginSnapshot(ctx, db.SnapshotKindFork, nil)
	})
	if err != nil {
		return nil, err
	}
	select {
	case result := <-s.work.DoChan(ticket.SnapshotId, func() (any, error) { return s.fork(asTenant(s.life, parent.TenantID), req, parent, ticket) }):
		if apierr.Refused(result.Err) || apierr.Internal.Has(result.Err) {
			s.freeKey(ctx)
		}
		return result.Val.(*airlockv1.ForkSandboxResponse), result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (s *scheduler) fork(ctx context.Context, req *airlockv1.ForkSandboxRequest, parent db.Sandbox, ticket *fleetv1.Ticket) (*airlockv1.ForkSandboxResponse, error) {
	if _, err := s.awaitImage(ctx, parent.ID, ticket.ImageId); err != nil && !errors.Is(err, pgx.ErrNoRows) {
		return nil, err
	}
	source, err := findSnapshot(ctx, s.db, ticket.SnapshotId)
	over := apierr.NoSnapshot.Has(err)
	var child db.SandboxInsertParams
	if err == nil {
		// Again, for the rules as they are now.
		if parent, err = s.db.SandboxGet(ctx, db.SandboxGetParams{ID: parent.ID, TenantID: parent.TenantID}); err == nil {
			child, err = inherit(ctx, parent, source.Snapshot.Env, req)
		}
	}
	if err != nil && !over {
		return nil, apierr.Partly(err)
	}

	resp := &airlockv1.ForkSandboxResponse{Children: make([]*airlockv1.ForkSandboxResponse_Child, max(1, req.GetCount()))}
	var all sync.WaitGroup
	for i := range resp.Children {
		p := child
		sum := sha256.Sum256(fmt.Append(nil, ticket.SnapshotId, " ", i))
		p.ID, p.LoadID = strings.ToLower(base32.StdEncoding.EncodeToString(sum[:])[:idLength]), &source.Image.ID
		find := func() (db.Sandbox, error) {
			return s.db.SandboxGet(ctx, db.SandboxGetParams{ID: p.ID, TenantID: parent.TenantID})
		}
		all.Go(func() {
			row, err := find()
			if errors.Is(err, pgx.ErrNoRows) && over {
				err = apierr.StartFailed.New("the first call with this idempotency key did not make this child")
			} else if errors.Is(err, pgx.ErrNoRows) {
				if row, err = s.place(ctx, p, need{shape: shapeOfRow(parent), image: &source.Image}); violates(err, "sandboxes_pkey") {
					row, err = find()
				}
			}
			resp.Children[i] = childOf(s.created(ctx, row, err))
		})
	}
	all.Wait()
	// Should this fail, it is pruned.
	_ = s.db.SnapshotDelete(ctx, ticket.SnapshotId)
	return resp, ctx.Err()
}

func childOf(sb *airlockv1.Sandbox, err error) *airlockv1.ForkSandboxResponse_Child {
	if err == nil {
		return &airlockv1.ForkSandboxResponse_Child{Result: &airlockv1.ForkSandboxResponse_Child_Sandbox{Sandbox: sb}}
	}
	if _, public := apierr.KindOf(err); !public {
		slog.Error("a fork's child failed", "error", err)
		err = apierr.Interrupted.New("the child may or may not have been made (the scheduler's log says why); `airlock ls` shows it if it was")
	}
	return &airlockv1.ForkSandboxResponse_Child{Result: &airlockv1.ForkSandboxResponse_Child_Problem{Problem: apierr.ToProblem(err)}}
}

// inherit describes a child: its parent, with what the call overrides.
func inherit(ctx context.Context, parent db.Sandbox, env []byte, req *airlockv1.ForkSandboxRequest) (p db.SandboxInsertParams, err error) {
	like, err := toProto(parent)
	if err != nil {
		return p, err
	}
	create := &airlockv1.CreateSandboxRequest{
		Template: like.Template, Cpus: &like.Cpus, MemoryMib: &like.MemoryMib, DiskMib: &like.DiskMib,
		Labels: like.Labels, Ttl: req.Ttl, ExpireAction: like.ExpireAction, WakeOnUse: like.WakeOnUse, Egress: like.Egress, Secrets: like.Secrets,
		IdlePause: like.IdlePause, IdleSuspend: like.IdleSuspend, CheckpointInterval: like.CheckpointInterval, CheckpointsKept: like.CheckpointsKept, PublicPorts: like.PublicPorts,
	}
	if maps.Copy(create.Labels, req.Labels); len(create.Labels) > maxLabels {
		return p, apierr.Invalid.New("labels: with the parent's there would be over %d", maxLabels)
	}
	if create.Env, err = mergeEnv(env, req.Env, like.Secrets); err != nil {
		return p, err
	}
	p, err = newSandbox(ctx, create)
	if p.ParentID, p.IdempotencyKey = parent.ID, ""; req.Ttl == nil {
		p.ExpireTime = parent.ExpireTime
	} else if req.Ttl.AsDuration() == 0 {
		p.ExpireTime = nil
	}
	return p, err
}

// mergeEnv lays a request's variables over a snapshot's, less those that secrets now fill.
func mergeEnv(saved []byte, given, secrets map[string]string) (env map[string]string, err error) {
	if err := json.Unmarshal(saved, &env); err != nil {
		return nil, err
	}
	maps.DeleteFunc(env, func(name, _ string) bool { return secrets[name] != "" })
	maps.Copy(env, given)
	return env, nil
}
