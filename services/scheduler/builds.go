package scheduler

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const (
	maxUnfinishedBuilds = 100
	maxBuildsPerDay     = 5000
	// maxLogBytes is for all the logs of a tenant.
	maxLogBytes = 512 << 20
	// logPageEntries of the builder's largest fit into an answer.
	logPageEntries = 200
)

var buildForm = regexp.MustCompile(`^build-[a-z0-9]{1,64}$`)

func findBuild(ctx context.Context, q *db.Queries, id string) (row db.BuildGetRow, err error) {
	if err = pgx.ErrNoRows; buildForm.MatchString(id) {
		row, err = q.BuildGet(ctx, db.BuildGetParams{ID: id, TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant)})
	}
	if errors.Is(err, pgx.ErrNoRows) {
		err = apierr.NoBuild.New("there is no build %q; `airlock template builds` lists those of the last seven days", id)
	}
	return row, err
}

func describeBuild(row db.BuildGetRow) *airlockv1.Build {
	b := &airlockv1.Build{
		Id: row.ID, State: airlockv1.Build_State(airlockv1.Build_State_value[strings.ToUpper(string(row.State))]),
		Name: row.Name, Tags: row.Tags, Digest: row.Digest, CreateTime: timestamppb.New(row.CreateTime), EndTime: timestamp(row.EndTime),
	}
	if row.State == db.BuildStateFailed {
		b.Failure = new(airlockv1.BuildFailure)
		_ = proto.Unmarshal(row.Failure, b.Failure) // We marshalled it.
	}
	return b
}

func getBuild(ctx context.Context, q *db.Queries, id string) (*airlockv1.Build, error) {
	row, err := findBuild(ctx, q, id)
	if err != nil {
		return nil, err
	}
	return describeBuild(row), nil
}

func (s *scheduler) CreateBuild(ctx context.Context, req *airlockv1.CreateBuildRequest) (*airlockv1.Build, error) {
	p := db.BuildInsertParams{ID: cmp.Or(req.Id, "build-"+strings.ToLower(rand.Text()[:idLength])), TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant)}
	// Not even a fingerprint of a password is stored.
	plain := proto.CloneOf(req)
	plain.Credentials = nil
	var errs [4]error
	p.Name, p.Tags, errs[0] = template.ParseTarget(req.Name, req.Tags...)
	_, _, errs[1] = spellRules(req.Egress)
	p.Request, errs[2] = proto.Marshal(plain)
	p.Credentials, errs[3] = s.sealCredentials(p.ID, req.Credentials)
	if err := cmp.Or(cmp.Or(errs[:]...), checkBuild(req)); err != nil {
		return nil, err
	}
	p.Tags = slices.Compact(slices.Sorted(slices.Values(p.Tags)))
	resp := new(airlockv1.Build)
	defer s.buildQueued.Send()
	return resp, s.mutate(ctx, plain, resp, func(q *db.Queries) (proto.Message, error) {
		if err := cmp.Or(q.TemplatesLock(ctx, p.TenantID), admitBuild(ctx, q, p.TenantID, req), takeSnapshot(ctx, q, req, &p)); err != nil {
			return nil, err
		}
		if err := cmp.Or(q.BuildInsert(ctx, p), q.BuildLogTrim(ctx, db.BuildLogTrimParams{TenantID: p.TenantID, Room: maxLogBytes})); violates(err, "builds_pkey") {
			return nil, apierr.Invalid.New("id: %s is taken; make a new one", p.ID)
		} else if err != nil {
			return nil, err
		}
		return getBuild(ctx, q, p.ID)
	})
}

// checkBuild refuses what the rules in the .proto file cannot say.
func checkBuild(req *airlockv1.CreateBuildRequest) error {
	w, sized := req.WarmStart, req.Cpus != nil || req.MemoryMib != nil || req.DiskMib != nil
	switch {
	case req.GetImage() != nil && req.GetImage().Reference == "" && req.GetImage().Upload == "":
		return apierr.Invalid.New("image: give a reference, or an upload")
	case w.GetCommand() == "" && len(w.GetArgv()) == 0 && (w.GetReadyCommand() != "" || w.GetReadyPort() != 0):
		return apierr.Invalid.New("a readiness check needs a start command")
	case req.GetSnapshot() != nil && !req.GetSnapshot().FilesOnly && (sized || proto.Size(w) > 0):
		return apierr.Invalid.New("a template that keeps a snapshot's processes has its size, and no warm start; for either, use --files-only (files_only in the API)")
	}
	return nil
}

func admitBuild(ctx context.Context, q *db.Queries, tenant string, req *airlockv1.CreateBuildRequest) error {
	n, err := q.BuildCount(ctx, tenant)
	switch {
	case err != nil:
		return err
	case n.Unfinished >= maxUnfinishedBuilds:
		return apierr.LimitReached.New("%d builds are queued or running already; wait for one, or cancel one", maxUnfinishedBuilds)
	case n.Today >= maxBuildsPerDay:
		return apierr.LimitReached.New("there have been %d builds within a day; try again later", maxBuildsPerDay)
	}
	for _, sum := range append(slices.Sorted(maps.Values(req.GetDockerfile().GetContexts())), cmp.Or(req.GetImage().GetUpload(), req.GetDockerfile().GetContext())) {
		if _, err := useBlob(ctx, q, tenant, sum); err != nil && sum != "" {
			return err
		}
	}
	return cmp.Or(checkVersions(ctx, q, tenant, 1), checkSecrets(ctx, q, tenant, req.Secrets))
}

// takeSnapshot has the build hold its snapshot, which may then be deleted.
func takeSnapshot(ctx context.Context, q *db.Queries, req *airlockv1.CreateBuildRequest, p *db.BuildInsertParams) error {
	if req.GetSnapshot() == nil {
		return nil
	}
	found, err := findSnapshot(ctx, q, req.GetSnapshot().Id)
	if p.ImageID, p.Env = &found.Image.ID, found.Snapshot.Env; err == nil && found.Image.Digest == "" {
		err = errNotStored(req.GetSnapshot().Id)
	}
	return err
}

func (s *scheduler) GetBuild(ctx context.Context, req *airlockv1.GetBuildRequest) (*airlockv1.Build, error) {
	return getBuild(ctx, s.db, req.Id)
}

func (s *scheduler) ListBuilds(ctx context.Context, req *airlockv1.ListBuildsRequest) (*airlockv1.ListBuildsResponse, error) {
	after, err := parsePageToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	resp, size := new(airlockv1.ListBuildsResponse), pageSize(req.PageSize)
	rows, err := s.db.BuildList(ctx, db.BuildListParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), After: after, PageSize: size + 1})
	if len(rows) > int(size) {
		rows, resp.NextPageToken = rows[:size], strconv.FormatInt(rows[size-1].Seq, 10)
	}
	for _, row := range rows {
		b := describeBuild(db.BuildGetRow(row))
		if resp.Builds = append(resp.Builds, b); b.Failure != nil {
			b.Failure.Output = ""
		}
	}
	return resp, err
}

func (s *scheduler) CancelBuild(ctx context.Context, req *airlockv1.CancelBuildRequest) (*airlockv1.Build, error) {
	resp := new(airlockv1.Build)
	err := s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		_, err := findBuild(ctx, q, req.Id)
		if err == nil {
			_, err = q.BuildEnd(ctx, db.BuildEndParams{ID: req.Id, State: db.BuildStateCancelled})
		}
		if err != nil {
			return nil, err
		}
		return getBuild(ctx, q, req.Id)
	})
	if err == nil {
		_ = s.clearBuildSandboxes(ctx) // Failing that, a chore does.
	}
	return resp, err
}

func (s *scheduler) ListBuildLog(ctx context.Context, req *airlockv1.ListBuildLogRequest) (*airlockv1.ListBuildLogResponse, error) {
	after, err := parsePageToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(followPatience); ; {
		// First, so that a build that has ended has its whole log.
		build, err := findBuild(ctx, s.db, req.Id)
		if err != nil {
			return nil, err
		}
		rows, err := s.db.BuildLogList(ctx, db.BuildLogListParams{BuildID: req.Id, After: after, PageSize: logPageEntries})
		more := req.Follow && build.EndTime == nil
		if err == nil && more && len(rows) == 0 && time.Now().Before(deadline) && daemon.Sleep(ctx, followInterval) {
			continue
		}
		resp := new(airlockv1.ListBuildLogResponse)
		for _, row := range rows {
			entry := new(airlockv1.BuildLogEntry)
			resp.Entries, after, err = append(resp.Entries, entry), row.Position, cmp.Or(err, proto.Unmarshal(row.Entry, entry))
		}
		if more || len(rows) == logPageEntries {
			resp.NextPageToken = strconv.FormatInt(after, 10)
		}
		return resp, err
	}
}
