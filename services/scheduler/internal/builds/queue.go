package builds

import (
	"context"
	"crypto/rand"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/templates"
)

const (
	// claimLife is how long a builder may be silent before its build is queued again.
	claimLife = 20 * time.Second
	// takePatience is how long a builder's call waits for a build.
	takePatience = 10 * time.Second

	credentialsPurpose = "registry credentials of "
)

var errUnclaimed = apierr.NoBuild.New("the build has ended, or has gone to another builder")

// queue hands builds to builders, and takes their results.
type queue struct {
	db        *database.DB
	authority *authority.Authority
	life      context.Context
	queued    daemon.Nudge
	perTenant int32
	tagsMoved func(ctx context.Context, tenant string)
}

// sealCredentials keeps them from the database and its backups.
func sealCredentials(
	a *authority.Authority, build string, credentials []*airlockv1.CreateBuildRequest_Credential,
) ([]byte, error) {
	if len(credentials) == 0 {
		return nil, nil
	}
	data, err := proto.Marshal(&airlockv1.CreateBuildRequest{Credentials: credentials})
	if err != nil {
		return nil, err
	}
	return a.Seal(credentialsPurpose+build, data), nil
}

// claimed finds the build that a builder holds.
func claimed(ctx context.Context, d *database.DB, c *fleetv1.Claim) (db.Build, error) {
	b, err := d.BuildClaimed(ctx, db.BuildClaimedParams{ID: c.GetBuildId(), Token: c.GetToken()})
	if errors.Is(err, pgx.ErrNoRows) {
		return b, errUnclaimed
	}
	return b, err
}

func (q *queue) TakeBuild(ctx context.Context, _ *fleetv1.TakeBuildRequest) (*fleetv1.TakeBuildResponse, error) {
	if err := q.db.BuilderHear(ctx); err != nil {
		return nil, err
	}
	deadline := time.Now().Add(takePatience)
	for time.Now().Before(deadline) && q.life.Err() == nil {
		b, err := q.take(ctx)
		if err == nil {
			return q.handOver(ctx, b)
		}
		if !errors.Is(err, pgx.ErrNoRows) {
			return nil, err
		}
		select {
		case <-q.queued:
		case <-time.After(time.Second): // Another scheduler may have queued one.
		case <-q.life.Done():
		case <-ctx.Done():
		}
	}
	return &fleetv1.TakeBuildResponse{}, nil
}

// take claims the next build of a tenant that has room for one more.
func (q *queue) take(ctx context.Context) (b db.Build, err error) {
	err = q.db.Transact(ctx, func(tx *db.Queries) error {
		if err := tx.BuildQueueLock(ctx); err != nil {
			return err
		}
		b, err = tx.BuildTake(ctx, db.BuildTakeParams{
			Token:        rand.Text(),
			LeaseSeconds: claimLife.Seconds(),
			PerTenant:    int64(q.perTenant),
		})
		return err
	})
	return b, err
}

func (q *queue) handOver(ctx context.Context, b db.Build) (*fleetv1.TakeBuildResponse, error) {
	if b.Credentials != nil {
		credentials, ok := q.authority.Unseal(credentialsPurpose+b.ID, b.Credentials)
		if !ok {
			const why = "the stack has restarted, which registry credentials do not outlast; build again"
			return &fleetv1.TakeBuildResponse{}, fail(ctx, q.db, b.ID, b.Token, &airlockv1.BuildFailure{Message: why})
		}
		b.Request = append(b.Request, credentials...) // Protobuf merges messages that follow each other.
	}
	position, err := q.db.BuildLogEnd(ctx, b.ID)
	if err != nil {
		return nil, err
	}
	resp := &fleetv1.TakeBuildResponse{
		Claim:       &fleetv1.Claim{BuildId: b.ID, Token: b.Token},
		Tenant:      b.TenantID,
		Request:     new(airlockv1.CreateBuildRequest),
		LogPosition: position,
	}
	return resp, proto.Unmarshal(b.Request, resp.Request)
}

func (q *queue) ReportBuild(ctx context.Context, req *fleetv1.ReportBuildRequest) (*emptypb.Empty, error) {
	extend := db.BuildExtendParams{ID: req.Claim.GetBuildId(), Token: req.Claim.GetToken(),
		LeaseSeconds: claimLife.Seconds()}
	if len(req.Entries) > 0 {
		extend.LogBytes = int64(proto.Size(req))
	}
	held, err := q.db.BuildExtend(ctx, extend)
	if err != nil {
		return nil, err
	}
	if held == 0 {
		return nil, errUnclaimed
	}
	if len(req.Entries) > 0 {
		p := db.BuildLogAppendParams{BuildID: req.Claim.BuildId}
		for i, e := range req.Entries {
			entry, _ := proto.Marshal(e) // It has just been unmarshalled.
			p.Positions = append(p.Positions, req.LogPosition+int64(i))
			p.Entries = append(p.Entries, entry)
		}
		if err := q.db.BuildLogAppend(ctx, p); err != nil {
			return nil, err
		}
	}
	return &emptypb.Empty{}, q.db.BuilderHear(ctx)
}

func (q *queue) FinishBuild(ctx context.Context, req *fleetv1.FinishBuildRequest) (*emptypb.Empty, error) {
	b, err := claimed(ctx, q.db, req.Claim)
	switch {
	case err != nil:
		return nil, err
	case req.Failure != nil:
		return &emptypb.Empty{}, fail(ctx, q.db, b.ID, b.Token, req.Failure)
	case req.Template == nil: // The builder is stopping, and gives the build back.
		return &emptypb.Empty{}, q.db.BuildRequeue(ctx, db.BuildRequeueParams{ID: b.ID, Token: b.Token, Refund: 1})
	}
	defer q.tagsMoved(ctx, b.TenantID)
	err = q.db.Transact(ctx, func(tx *db.Queries) error { return succeed(ctx, tx, b, req.Template) })
	if quota := record.OverQuota(err); quota != nil {
		err = quota
	}
	if apierr.Refused(err) {
		err = fail(ctx, q.db, b.ID, b.Token, &airlockv1.BuildFailure{Message: apierr.Message(err)})
	}
	return &emptypb.Empty{}, err
}

func succeed(ctx context.Context, q *db.Queries, b db.Build, t *snapshotv1.Template) error {
	if err := q.TemplatesLock(ctx, b.TenantID); err != nil {
		return err
	}
	v, err := recordTemplate(ctx, q, b.TenantID, t)
	if err != nil {
		return err
	}
	version := db.VersionInsertParams{TenantID: b.TenantID, Name: b.Name, Digest: v.Digest}
	if v.Snapshot != "" {
		capture, err := q.VersionCapture(ctx, db.VersionCaptureParams{TenantID: b.TenantID, Digest: v.Snapshot})
		if err != nil {
			return err
		}
		version.StoredCaptureID = &capture.ID
	}
	ended, err := q.BuildEnd(ctx, db.BuildEndParams{ID: b.ID, Token: b.Token, State: db.BuildStateSucceeded,
		Digest: v.Digest})
	if err != nil {
		return err
	}
	if ended == 0 {
		return errUnclaimed
	}
	return templates.Publish(ctx, q, version, b.Tags, &b.CreateTime)
}

// recordTemplate believes a builder in no disk that is not the tenant's.
func recordTemplate(
	ctx context.Context, q *db.Queries, tenant string, t *snapshotv1.Template,
) (*template.Version, error) {
	t.Tenant = tenant
	v, err := template.Encode(t)
	if err != nil {
		return nil, err
	}
	for _, sum := range v.Disks() {
		if _, err := useBlob(ctx, q, tenant, sum); err != nil {
			return nil, err
		}
	}
	return v, q.TemplateInsert(ctx, db.TemplateInsertParams{
		Digest:    v.Digest,
		TenantID:  tenant,
		Encoded:   v.Bytes,
		Disks:     v.Disks(),
		Cpus:      v.Cpus,
		MemoryMib: v.MemoryMib,
		DiskMib:   v.DiskMib,
	})
}

// fail ends a build. An empty token ends it whoever holds it.
func fail(ctx context.Context, d *database.DB, id, token string, why *airlockv1.BuildFailure) error {
	failure, err := proto.Marshal(why)
	if err != nil {
		return err
	}
	_, err = d.BuildEnd(ctx, db.BuildEndParams{ID: id, Token: token, State: db.BuildStateFailed, Failure: failure})
	return err
}
