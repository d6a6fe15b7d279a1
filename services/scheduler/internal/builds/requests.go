package builds

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
	"github.com/airlock/airlock/services/scheduler/internal/templates"
)

const (
	maxUnfinished = 100
	maxPerDay     = 5000
	// maxLogBytes is for all the logs of a tenant.
	maxLogBytes = 512 << 20
	// logPageEntries of the builder's largest fit into an answer.
	logPageEntries = 200
)

var idForm = regexp.MustCompile(`^build-[a-z0-9]{1,64}$`)

// requests answers tenants' calls about their builds.
type requests struct {
	db        *database.DB
	authority *authority.Authority
	sandboxes *Sandboxes
	queued    daemon.Nudge
}

func (r *requests) CreateBuild(ctx context.Context, req *airlockv1.CreateBuildRequest) (*airlockv1.Build, error) {
	// Not even a fingerprint of a password is stored.
	plain := proto.CloneOf(req)
	plain.Credentials = nil
	p, err := newRow(ctx, plain)
	if err != nil {
		return nil, err
	}
	if p.Credentials, err = sealCredentials(r.authority, p.ID, req.Credentials); err != nil {
		return nil, err
	}
	resp := new(airlockv1.Build)
	defer r.queued.Send()
	return resp, r.db.Once(ctx, plain, resp, func(q *db.Queries) (proto.Message, error) {
		if err := enqueue(ctx, q, p, plain); err != nil {
			return nil, err
		}
		return get(ctx, q, p.ID)
	})
}

// newRow refuses what the rules in the .proto file cannot say.
func newRow(ctx context.Context, req *airlockv1.CreateBuildRequest) (p db.BuildInsertParams, err error) {
	p = db.BuildInsertParams{ID: cmp.Or(req.Id, database.NewID("build-")), TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant)}
	if p.Name, p.Tags, err = template.ParseTarget(req.Name, req.Tags...); err != nil {
		return p, err
	}
	p.Tags = slices.Compact(slices.Sorted(slices.Values(p.Tags)))
	warm := req.WarmStart
	starts := warm.GetCommand() != "" || len(warm.GetArgv()) > 0
	sized := req.Cpus != nil || req.MemoryMib != nil || req.DiskMib != nil
	switch {
	case req.GetImage() != nil && req.GetImage().Reference == "" && req.GetImage().Upload == "":
		return p, apierr.Invalid.New("image: give a reference, or an upload")
	case starts && warm.Entrypoint:
		return p, apierr.Invalid.New("give a start command, or take the image's ENTRYPOINT, not both")
	case !starts && !warm.GetEntrypoint() && !warm.GetSystemd() && (warm.GetReadyCommand() != "" || warm.GetReadyPort() != 0):
		return p, apierr.Invalid.New("a readiness check needs a start command")
	case req.GetSnapshot() != nil && !req.GetSnapshot().FilesOnly && (sized || proto.Size(warm) > 0):
		return p, apierr.Invalid.New("a template that keeps a snapshot's processes has its size, and no warm start; " +
			"for either, use --files-only (files_only in the API)")
	}
	return p, nil
}

// encodeRequest writes profiles out as they are now, since a template keeps its build's rules for its start command.
func encodeRequest(ctx context.Context, q *db.Queries, tenant string, req *airlockv1.CreateBuildRequest) ([]byte, error) {
	allow, deny, err := sandboxes.NormalizeRules(req.Egress)
	if err != nil {
		return nil, err
	}
	rules := &airlockv1.EgressPolicy{Allow: allow, Deny: deny}
	if len(policy.ProfilesIn(rules)) == 0 {
		return proto.Marshal(req)
	}
	expanded := proto.CloneOf(req)
	if expanded.Egress, err = sandboxes.ExpandProfiles(ctx, q, tenant, rules); err != nil {
		return nil, err
	}
	if _, _, err := sandboxes.NormalizeRules(expanded.Egress); err != nil {
		return nil, apierr.Invalid.New("egress: with its profiles written out, the build has too many rules")
	}
	return proto.Marshal(expanded)
}

func enqueue(ctx context.Context, q *db.Queries, p db.BuildInsertParams, req *airlockv1.CreateBuildRequest) (err error) {
	if p.Request, err = encodeRequest(ctx, q, p.TenantID, req); err != nil {
		return err
	}
	if err := q.TemplatesLock(ctx, p.TenantID); err != nil {
		return err
	}
	if err := admit(ctx, q, p.TenantID, req); err != nil {
		return err
	}
	// The build holds its snapshot's capture, so the snapshot may be deleted meanwhile.
	if from := req.GetSnapshot(); from != nil {
		found, err := sandboxes.FindSnapshot(ctx, q, from.Id)
		if err != nil {
			return err
		}
		if found.Capture.Digest == "" {
			return sandboxes.ErrNotStored(from.Id)
		}
		p.StoredCaptureID = &found.Capture.ID
		p.Env = found.Snapshot.Env
	}
	err = q.BuildInsert(ctx, p)
	if database.Violates(err, "builds_pkey") {
		return apierr.Invalid.New("id: %s is taken; make a new one", p.ID)
	}
	if err != nil {
		return err
	}
	return q.BuildLogTrim(ctx, db.BuildLogTrimParams{TenantID: p.TenantID, Room: maxLogBytes})
}

// admit checks the tenant's limits, and that it has all that the build names.
func admit(ctx context.Context, q *db.Queries, tenant string, req *airlockv1.CreateBuildRequest) error {
	count, err := q.BuildCount(ctx, tenant)
	switch {
	case err != nil:
		return err
	case count.Unfinished >= maxUnfinished:
		return apierr.LimitReached.New("%d builds are queued or running already; wait for one, or cancel one", maxUnfinished)
	case count.Today >= maxPerDay:
		return apierr.LimitReached.New("there have been %d builds within a day; try again later", maxPerDay)
	}
	sums := slices.Sorted(maps.Values(req.GetDockerfile().GetContexts()))
	for _, sum := range append(sums, req.GetImage().GetUpload(), req.GetDockerfile().GetContext()) {
		if sum == "" {
			continue
		}
		if _, err := useBlob(ctx, q, tenant, sum); err != nil {
			return err
		}
	}
	if err := templates.CheckCount(ctx, q, tenant, 1); err != nil {
		return err
	}
	return sandboxes.CheckSecrets(ctx, q, tenant, req.Secrets)
}

func (r *requests) GetBuild(ctx context.Context, req *airlockv1.GetBuildRequest) (*airlockv1.Build, error) {
	return get(ctx, r.db.Queries, req.Id)
}

func (r *requests) ListBuilds(
	ctx context.Context, req *airlockv1.ListBuildsRequest,
) (*airlockv1.ListBuildsResponse, error) {
	after, err := paging.ParseToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	size := paging.Size(req.PageSize)
	rows, err := r.db.BuildList(ctx, db.BuildListParams{
		TenantID:    rpcmeta.Get(ctx, rpcmeta.Tenant),
		After:       after,
		PageSize:    size + 1,
		NewestFirst: req.NewestFirst,
	})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListBuildsResponse)
	rows, resp.NextPageToken = paging.Cut(rows, size, func(last db.BuildListRow) string { return paging.Token(last.Seq) })
	for _, row := range rows {
		b := describe(db.BuildGetRow(row))
		if b.Failure != nil {
			b.Failure.Output = ""
		}
		resp.Builds = append(resp.Builds, b)
	}
	return resp, nil
}

func (r *requests) CancelBuild(ctx context.Context, req *airlockv1.CancelBuildRequest) (*airlockv1.Build, error) {
	resp := new(airlockv1.Build)
	err := r.db.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if _, err := get(ctx, q, req.Id); err != nil {
			return nil, err
		}
		if _, err := q.BuildEnd(ctx, db.BuildEndParams{ID: req.Id, State: db.BuildStateCancelled}); err != nil {
			return nil, err
		}
		return get(ctx, q, req.Id)
	})
	if err != nil {
		return nil, err
	}
	_ = r.sandboxes.DeleteAbandoned(ctx) // If this fails, a chore repeats it.
	return resp, nil
}

func (r *requests) ListBuildLog(
	ctx context.Context, req *airlockv1.ListBuildLogRequest,
) (*airlockv1.ListBuildLogResponse, error) {
	after, err := paging.ParseToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	rows, more, err := paging.Follow(ctx, req.Follow,
		func() (bool, error) {
			build, err := get(ctx, r.db.Queries, req.Id)
			return build.GetEndTime() == nil, err
		},
		func() ([]db.BuildLogListRow, error) {
			return r.db.BuildLogList(ctx, db.BuildLogListParams{BuildID: req.Id, After: after, PageSize: logPageEntries})
		})
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListBuildLogResponse)
	for _, row := range rows {
		entry := new(airlockv1.BuildLogEntry)
		if err := proto.Unmarshal(row.Entry, entry); err != nil {
			return nil, err
		}
		resp.Entries = append(resp.Entries, entry)
		after = row.Position
	}
	if more || len(rows) == logPageEntries {
		resp.NextPageToken = paging.Token(after)
	}
	return resp, nil
}

// get describes one of the calling tenant's builds.
func get(ctx context.Context, q *db.Queries, id string) (*airlockv1.Build, error) {
	errNoBuild := apierr.NoBuild.New("there is no build %q; `airlock template builds` lists those of the last seven days", id)
	if !idForm.MatchString(id) {
		return nil, errNoBuild
	}
	row, err := q.BuildGet(ctx, db.BuildGetParams{ID: id, TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant)})
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, errNoBuild
	}
	if err != nil {
		return nil, err
	}
	return describe(row), nil
}

func describe(row db.BuildGetRow) *airlockv1.Build {
	b := &airlockv1.Build{
		Id:         row.ID,
		State:      airlockv1.Build_State(airlockv1.Build_State_value[strings.ToUpper(string(row.State))]),
		Name:       row.Name,
		Tags:       row.Tags,
		Digest:     row.Digest,
		CreateTime: timestamppb.New(row.CreateTime),
		EndTime:    database.Timestamp(row.EndTime),
	}
	if row.State == db.BuildStateFailed {
		b.Failure = new(airlockv1.BuildFailure)
		_ = proto.Unmarshal(row.Failure, b.Failure) // We marshalled it.
	}
	return b
}
