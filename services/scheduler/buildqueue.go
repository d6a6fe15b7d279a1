package scheduler

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	// claimLife is how long a builder may be silent before its build is queued again.
	claimLife = 20 * time.Second
	// maxAttempts stops a build that takes its builders down with it.
	maxAttempts = 3
	// builderPatience is how long builds wait while no builder at all is heard.
	builderPatience = time.Minute
	takePatience    = 10 * time.Second

	credentialsPurpose = "registry credentials of "
)

var errUnclaimed = apierr.NoBuild.New("the build has ended, or has gone to another builder")

// sealCredentials keeps them from the database and its backups.
func (s *scheduler) sealCredentials(build string, credentials []*airlockv1.CreateBuildRequest_Credential) ([]byte, error) {
	if len(credentials) == 0 {
		return nil, nil
	}
	data, err := proto.Marshal(&airlockv1.CreateBuildRequest{Credentials: credentials})
	return s.authority.Seal(credentialsPurpose+build, data), err
}

// claimed finds the build that a builder holds, and its request.
func (s *scheduler) claimed(ctx context.Context, c *fleetv1.Claim) (db.Build, *airlockv1.CreateBuildRequest, error) {
	b, err := s.db.BuildClaimed(ctx, db.BuildClaimedParams{ID: c.GetBuildId(), Token: c.GetToken()})
	if errors.Is(err, pgx.ErrNoRows) {
		err = errUnclaimed
	}
	req := new(airlockv1.CreateBuildRequest)
	return b, req, cmp.Or(err, proto.Unmarshal(b.Request, req))
}

func (s *scheduler) TakeBuild(ctx context.Context, _ *fleetv1.TakeBuildRequest) (*fleetv1.TakeBuildResponse, error) {
	if err := s.db.BuilderHear(ctx); err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(takePatience); time.Now().Before(deadline) && s.life.Err() == nil; {
		s.taking.Lock()
		b, err := s.db.BuildTake(ctx, db.BuildTakeParams{Token: rand.Text(), LeaseSeconds: claimLife.Seconds(), PerTenant: int64(s.buildsPerTenant)})
		s.taking.Unlock()
		if err == nil {
			return s.handOver(ctx, b)
		}
		if !errors.Is(err, pgx.ErrNoRows) {
			return nil, err
		}
		select {
		case <-s.buildQueued:
		case <-time.After(time.Second): // Another scheduler may have queued one.
		case <-s.life.Done():
		case <-ctx.Done():
		}
	}
	return &fleetv1.TakeBuildResponse{}, nil
}

func (s *scheduler) handOver(ctx context.Context, b db.Build) (_ *fleetv1.TakeBuildResponse, err error) {
	resp := &fleetv1.TakeBuildResponse{Claim: &fleetv1.Claim{BuildId: b.ID, Token: b.Token}, Tenant: b.TenantID, Request: new(airlockv1.CreateBuildRequest)}
	if b.Credentials != nil {
		credentials, ok := s.authority.Unseal(credentialsPurpose+b.ID, b.Credentials)
		if !ok {
			return &fleetv1.TakeBuildResponse{}, s.failBuild(ctx, b.ID, b.Token, &airlockv1.BuildFailure{Message: "the stack has restarted, which registry credentials do not outlast; build again"})
		}
		b.Request = append(b.Request, credentials...)
	}
	resp.LogPosition, err = s.db.BuildLogEnd(ctx, b.ID)
	return resp, cmp.Or(err, proto.Unmarshal(b.Request, resp.Request))
}

func (s *scheduler) ReportBuild(ctx context.Context, req *fleetv1.ReportBuildRequest) (*emptypb.Empty, error) {
	held, err := s.db.BuildExtend(ctx, db.BuildExtendParams{ID: req.Claim.GetBuildId(), Token: req.Claim.GetToken(), LeaseSeconds: claimLife.Seconds(), LogBytes: int64(proto.Size(req) * min(1, len(req.Entries)))})
	if err != nil || held == 0 {
		return nil, cmp.Or(err, errUnclaimed)
	}
	if len(req.Entries) == 0 {
		return &emptypb.Empty{}, s.db.BuilderHear(ctx)
	}
	p := db.BuildLogAppendParams{BuildID: req.Claim.BuildId}
	for i, e := range req.Entries {
		entry, _ := proto.Marshal(e) // It has just been unmarshalled.
		p.Positions, p.Entries = append(p.Positions, req.LogPosition+int64(i)), append(p.Entries, entry)
	}
	return &emptypb.Empty{}, cmp.Or(s.db.BuildLogAppend(ctx, p), s.db.BuilderHear(ctx))
}

func (s *scheduler) FinishBuild(ctx context.Context, req *fleetv1.FinishBuildRequest) (*emptypb.Empty, error) {
	b, _, err := s.claimed(ctx, req.Claim)
	switch {
	case err != nil:
	case req.Failure != nil:
		err = s.failBuild(ctx, b.ID, b.Token, req.Failure)
	case req.Template == nil:
		err = s.db.BuildRequeue(ctx, db.BuildRequeueParams{ID: b.ID, Token: b.Token, Refund: 1})
	default:
		err = pgx.BeginFunc(ctx, s.postgres, func(tx pgx.Tx) error { return succeed(ctx, s.db.WithTx(tx), b, req.Template) })
		if err = cmp.Or(record.OverQuota(err), err); apierr.Refused(err) {
			err = s.failBuild(ctx, b.ID, b.Token, &airlockv1.BuildFailure{Message: apierr.Message(err)})
		}
		s.rollOverPools(ctx, b.TenantID)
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
		image, err := q.VersionImage(ctx, db.VersionImageParams{TenantID: b.TenantID, Digest: v.Snapshot})
		if version.ImageID = &image.ID; err != nil {
			return err
		}
	}
	if ended, err := q.BuildEnd(ctx, db.BuildEndParams{ID: b.ID, Token: b.Token, State: db.BuildStateSucceeded, Digest: v.Digest}); err != nil || ended == 0 {
		return cmp.Or(err, errUnclaimed)
	}
	return publish(ctx, q, version, b.Tags, &b.CreateTime)
}

// recordTemplate believes a builder in no disk that is not the tenant's.
func recordTemplate(ctx context.Context, q *db.Queries, tenant string, t *snapshotv1.Template) (*template.Version, error) {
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
		Digest: v.Digest, TenantID: tenant, Encoded: v.Bytes, Disks: v.Disks(), Cpus: v.Cpus, MemoryMib: v.MemoryMib, DiskMib: v.DiskMib,
	})
}

func (s *scheduler) failBuild(ctx context.Context, id, token string, why *airlockv1.BuildFailure) error {
	failure, err := proto.Marshal(why)
	if err == nil {
		_, err = s.db.BuildEnd(ctx, db.BuildEndParams{ID: id, Token: token, State: db.BuildStateFailed, Failure: failure})
	}
	return err
}

// buildWatch sees to the builds whose builders have gone.
type buildWatch struct {
	*scheduler
	// since is when we could last not have heard a builder.
	since time.Time
}

func (w *buildWatch) look(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	stuck, err := w.db.BuildListStuck(ctx, builderPatience.Seconds())
	if err != nil || w.since.IsZero() {
		w.since = time.Now()
	}
	for _, b := range stuck {
		switch heard := time.Since(w.since); {
		case b.State == db.BuildStateQueued && heard > builderPatience:
			err = errors.Join(err, w.failBuild(ctx, b.ID, "", &airlockv1.BuildFailure{Message: "no builder is running; ask the operator to start `airlockd builder`"}))
		case b.State == db.BuildStateQueued, heard < claimLife:
		case b.Attempts >= maxAttempts:
			err = errors.Join(err, w.failBuild(ctx, b.ID, b.Token, &airlockv1.BuildFailure{Message: fmt.Sprintf("its builder stopped %d times; the builder's log says why", maxAttempts)}))
		default:
			err = errors.Join(err, w.db.BuildRequeue(ctx, db.BuildRequeueParams{ID: b.ID, Token: b.Token}))
		}
	}
	return err
}
