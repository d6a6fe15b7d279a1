package scheduler

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// maxVersions bounds a tenant's versions and tags together.
const maxVersions = 10_000

// findVersion follows a reference to one of a tenant's versions.
func findVersion(ctx context.Context, q *db.Queries, tenant, text string) (v db.VersionFindRow, ref template.Ref, err error) {
	ref, ok := template.ParseRef(text)
	if ref = ref.Tagged(); ok {
		v, err = q.VersionFind(ctx, db.VersionFindParams{TenantID: tenant, Name: ref.Name, Tag: ref.Tag, Digest: ref.Digest})
	}
	if !ok || errors.Is(err, pgx.ErrNoRows) {
		err = errNoTemplate(ctx, q, tenant, text)
	}
	return v, ref, err
}

func errNoTemplate(ctx context.Context, q *db.Queries, tenant, text string) error {
	const shown = 10
	names := []string{template.Base}
	rows, _ := q.VersionList(ctx, db.VersionListParams{TenantID: tenant, PageSize: defaultPageSize}) // They are only a hint.
	for _, row := range slices.Backward(rows) {
		for _, tag := range row.Tags {
			names = append(names, template.Ref{Name: row.Name, Tag: tag}.String())
		}
	}
	if len(names) > shown {
		names = append(names[:shown], "and what else `airlock template ls` lists")
	}
	return apierr.NoTemplate.New("there is no template %q; choose from: %s", text, strings.Join(names, ", "))
}

func shapeOfVersion(v db.VersionFindRow) shape.Shape {
	return shape.Shape{Template: v.Digest, CPUs: v.Cpus, MemoryMiB: v.MemoryMib, DiskMiB: v.DiskMib}
}

// loadTemplate gives a template as workers get it, and decoded.
func loadTemplate(ctx context.Context, q *db.Queries, digest string) (*fleetv1.StoredTemplate, *template.Version, error) {
	ctx, cancel := context.WithTimeout(ctx, queryDeadline)
	defer cancel()
	row, err := q.TemplateGet(ctx, digest)
	if errors.Is(err, pgx.ErrNoRows) {
		err = apierr.NoTemplate.New("the template %s has just been removed", digest)
	}
	if err != nil {
		return nil, nil, err
	}
	v, err := template.Decode(row.Encoded)
	return &fleetv1.StoredTemplate{Encoded: row.Encoded, StoreId: row.StoreID}, v, err
}

func describeBase() *airlockv1.Template {
	d := shape.Default
	return &airlockv1.Template{Name: template.Base, Tags: []string{template.Latest}, Cpus: d.CPUs, MemoryMib: d.MemoryMiB, DiskMib: d.DiskMiB}
}

func describeVersion(v db.VersionListRow) *airlockv1.Template {
	return &airlockv1.Template{
		Name: v.Name, Digest: v.Digest, Tags: v.Tags, CreateTime: timestamppb.New(v.CreateTime), SizeBytes: v.SizeBytes,
		Cpus: v.Cpus, MemoryMib: v.MemoryMib, DiskMib: v.DiskMib, FromSnapshot: v.ImageID != nil,
	}
}

func getTemplate(ctx context.Context, q *db.Queries, text string) (*airlockv1.Template, error) {
	tenant := rpcmeta.Get(ctx, rpcmeta.Tenant)
	found, _, err := findVersion(ctx, q, tenant, text)
	if err != nil {
		return nil, err
	}
	rows, err := q.VersionList(ctx, db.VersionListParams{TenantID: tenant, Name: found.Name, Digest: found.Digest, PageSize: 1})
	if err != nil || len(rows) == 0 {
		return nil, cmp.Or(err, errNoTemplate(ctx, q, tenant, text))
	}
	_, v, err := loadTemplate(ctx, q, found.Digest)
	if err != nil {
		return nil, err
	}
	t := describeVersion(rows[0])
	t.Config, t.WarmStart = v.Config, v.WarmStart
	return t, nil
}

func (s *scheduler) GetTemplate(ctx context.Context, req *airlockv1.GetTemplateRequest) (*airlockv1.Template, error) {
	if template.IsBase(req.Name) {
		return describeBase(), nil
	}
	return getTemplate(ctx, s.db, req.Name)
}

func (s *scheduler) ListTemplates(ctx context.Context, req *airlockv1.ListTemplatesRequest) (*airlockv1.ListTemplatesResponse, error) {
	after, err := parsePageToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	resp, size := new(airlockv1.ListTemplatesResponse), pageSize(req.PageSize)
	if req.PageToken == "" && (req.Name == "" || req.Name == template.Base) {
		resp.Templates, size = append(resp.Templates, describeBase()), size-1
	}
	rows, err := s.db.VersionList(ctx, db.VersionListParams{TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant), Name: req.Name, After: after, PageSize: size + 1})
	if len(rows) > int(size) {
		rows, resp.NextPageToken = rows[:size], strconv.FormatInt(rows[size].Seq-1, 10)
	}
	for _, row := range rows {
		resp.Templates = append(resp.Templates, describeVersion(row))
	}
	return resp, err
}

// changeTemplates runs a change alone among the calling tenant's, and then has the pools follow.
func (s *scheduler) changeTemplates(ctx context.Context, req, resp proto.Message, change func(q *db.Queries, tenant string) (proto.Message, error)) error {
	defer s.rollOverPools(ctx, rpcmeta.Get(ctx, rpcmeta.Tenant))
	return s.mutate(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		tenant := rpcmeta.Get(ctx, rpcmeta.Tenant)
		if err := q.TemplatesLock(ctx, tenant); err != nil {
			return nil, err
		}
		return change(q, tenant)
	})
}

func (s *scheduler) TagTemplate(ctx context.Context, req *airlockv1.TagTemplateRequest) (*airlockv1.Template, error) {
	name, tags, err := template.ParseTarget(req.Target)
	if err == nil && template.IsBase(req.Name) {
		err = apierr.Invalid.New("the template %q has no version to tag; build one with FROM %[1]s", template.Base)
	}
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.Template)
	return resp, s.changeTemplates(ctx, req, resp, func(q *db.Queries, tenant string) (proto.Message, error) {
		v, _, err := findVersion(ctx, q, tenant, req.Name)
		if err == nil {
			err = publish(ctx, q, db.VersionInsertParams{TenantID: tenant, Name: name, Digest: v.Digest, ImageID: v.ImageID}, tags, nil)
		}
		if err != nil {
			return nil, err
		}
		return getTemplate(ctx, q, template.Ref{Name: name, Digest: v.Digest}.String())
	})
}

// publish names a version, and moves to it the tags that no one has moved since it was asked for.
func publish(ctx context.Context, q *db.Queries, v db.VersionInsertParams, tags []string, asked *time.Time) error {
	added, err := q.VersionInsert(ctx, v)
	for i := 0; i < len(tags) && err == nil; i++ {
		err = q.TagSet(ctx, db.TagSetParams{TenantID: v.TenantID, Name: v.Name, Tag: tags[i], Digest: v.Digest, AskTime: asked})
	}
	if err == nil && added > 0 {
		err = q.VersionCheckQuota(ctx, v.TenantID)
	}
	if err != nil {
		return err
	}
	return checkVersions(ctx, q, v.TenantID, 0)
}

func checkVersions(ctx context.Context, q *db.Queries, tenant string, more int64) error {
	n, err := q.VersionCount(ctx, tenant)
	if err == nil && n+more > maxVersions {
		err = apierr.LimitReached.New("that would make over %d versions and tags; remove some with `airlock template rm`", maxVersions)
	}
	return err
}

func (s *scheduler) DeleteTemplate(ctx context.Context, req *airlockv1.DeleteTemplateRequest) (*emptypb.Empty, error) {
	if template.IsBase(req.Name) {
		return nil, apierr.Invalid.New("the template %q is built in, and cannot be removed", template.Base)
	}
	resp := new(emptypb.Empty)
	return resp, s.changeTemplates(ctx, req, resp, func(q *db.Queries, tenant string) (_ proto.Message, err error) {
		var removed int64
		if ref, ok := template.ParseRef(req.Name); ok && ref.Tag != "" {
			removed, err = q.TagDelete(ctx, db.TagDeleteParams{TenantID: tenant, Name: ref.Name, Tag: ref.Tag})
		} else if ok {
			removed, err = q.VersionDelete(ctx, db.VersionDeleteParams{TenantID: tenant, Name: ref.Name, Digest: ref.Digest})
		}
		if err != nil || removed == 0 {
			return nil, cmp.Or(err, errNoTemplate(ctx, q, tenant, req.Name))
		}
		return &emptypb.Empty{}, q.TemplatePoolPrune(ctx)
	})
}
