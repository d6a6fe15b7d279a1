package templates

import (
	"context"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
)

// Service is the API's TemplateService.
type Service struct {
	airlockv1.UnsafeTemplateServiceServer
	DB *database.DB
	// TagsMoved is called after a change to a tenant's templates.
	TagsMoved func(ctx context.Context, tenant string)
}

// GetTemplate implements the API's call.
func (s *Service) GetTemplate(ctx context.Context, req *airlockv1.GetTemplateRequest) (*airlockv1.Template, error) {
	if template.IsBase(req.Name) {
		return describeBase(), nil
	}
	return get(ctx, s.DB.Queries, rpcmeta.Get(ctx, rpcmeta.Tenant), req.Name)
}

// ListTemplates implements the API's call.
func (s *Service) ListTemplates(
	ctx context.Context, req *airlockv1.ListTemplatesRequest,
) (*airlockv1.ListTemplatesResponse, error) {
	after, err := paging.ParseToken(req.PageToken)
	if err != nil {
		return nil, err
	}
	resp := new(airlockv1.ListTemplatesResponse)
	size := paging.Size(req.PageSize)
	if req.PageToken == "" && (req.Name == "" || req.Name == template.Base) {
		resp.Templates = append(resp.Templates, describeBase())
		size--
	}
	rows, err := s.DB.VersionList(ctx, db.VersionListParams{
		TenantID: rpcmeta.Get(ctx, rpcmeta.Tenant),
		Name:     req.Name,
		After:    after,
		PageSize: size + 1,
	})
	if err != nil {
		return nil, err
	}
	// The token comes from the next page's first row, since "base" may fill this page alone.
	if len(rows) > int(size) {
		resp.NextPageToken = paging.Token(rows[size].Seq - 1)
		rows = rows[:size]
	}
	for _, row := range rows {
		resp.Templates = append(resp.Templates, describe(row))
	}
	return resp, nil
}

// TagTemplate implements the API's call.
func (s *Service) TagTemplate(ctx context.Context, req *airlockv1.TagTemplateRequest) (*airlockv1.Template, error) {
	name, tags, err := template.ParseTarget(req.Target)
	if err != nil {
		return nil, err
	}
	if template.IsBase(req.Name) {
		return nil, apierr.Invalid.New("the template %q has no version to tag; build one with FROM %[1]s", template.Base)
	}
	resp := new(airlockv1.Template)
	return resp, s.change(ctx, req, resp, func(q *db.Queries, tenant string) (proto.Message, error) {
		v, _, err := FindVersion(ctx, q, tenant, req.Name)
		if err != nil {
			return nil, err
		}
		named := db.VersionInsertParams{TenantID: tenant, Name: name, Digest: v.Digest, StoredCaptureID: v.StoredCaptureID}
		if err := Publish(ctx, q, named, tags, nil); err != nil {
			return nil, err
		}
		return get(ctx, q, tenant, template.Ref{Name: name, Digest: v.Digest}.String())
	})
}

// DeleteTemplate implements the API's call.
func (s *Service) DeleteTemplate(ctx context.Context, req *airlockv1.DeleteTemplateRequest) (*emptypb.Empty, error) {
	if template.IsBase(req.Name) {
		return nil, apierr.Invalid.New("the template %q is built in, and cannot be removed", template.Base)
	}
	resp := new(emptypb.Empty)
	return resp, s.change(ctx, req, resp, func(q *db.Queries, tenant string) (proto.Message, error) {
		removed, err := remove(ctx, q, tenant, req.Name)
		if err != nil {
			return nil, err
		}
		if removed == 0 {
			return nil, errNoTemplate(ctx, q, tenant, req.Name)
		}
		return &emptypb.Empty{}, q.TemplatePoolPrune(ctx)
	})
}

// remove deletes a tag, a version, or all versions of a name, and counts what went.
func remove(ctx context.Context, q *db.Queries, tenant, text string) (int64, error) {
	ref, ok := template.ParseRef(text)
	switch {
	case !ok:
		return 0, nil
	case ref.Tag != "":
		return q.TagDelete(ctx, db.TagDeleteParams{TenantID: tenant, Name: ref.Name, Tag: ref.Tag})
	}
	return q.VersionDelete(ctx, db.VersionDeleteParams{TenantID: tenant, Name: ref.Name, Digest: ref.Digest})
}

// change runs alone among the calling tenant's changes of templates.
func (s *Service) change(
	ctx context.Context, req, resp proto.Message, run func(q *db.Queries, tenant string) (proto.Message, error),
) error {
	tenant := rpcmeta.Get(ctx, rpcmeta.Tenant)
	defer s.TagsMoved(ctx, tenant)
	return s.DB.Once(ctx, req, resp, func(q *db.Queries) (proto.Message, error) {
		if err := q.TemplatesLock(ctx, tenant); err != nil {
			return nil, err
		}
		return run(q, tenant)
	})
}

func get(ctx context.Context, q *db.Queries, tenant, text string) (*airlockv1.Template, error) {
	found, _, err := FindVersion(ctx, q, tenant, text)
	if err != nil {
		return nil, err
	}
	rows, err := q.VersionList(ctx, db.VersionListParams{TenantID: tenant, Name: found.Name, Digest: found.Digest,
		PageSize: 1})
	if err != nil {
		return nil, err
	}
	if len(rows) == 0 {
		return nil, errNoTemplate(ctx, q, tenant, text)
	}
	_, v, err := Load(ctx, q, found.Digest)
	if err != nil {
		return nil, err
	}
	t := describe(rows[0])
	t.Config = v.Config
	t.WarmStart = v.WarmStart
	return t, nil
}

func describeBase() *airlockv1.Template {
	return &airlockv1.Template{
		Name:      template.Base,
		Tags:      []string{template.Latest},
		Cpus:      shape.Default.CPUs,
		MemoryMib: shape.Default.MemoryMiB,
		DiskMib:   shape.Default.DiskMiB,
	}
}

func describe(v db.VersionListRow) *airlockv1.Template {
	return &airlockv1.Template{
		Name:         v.Name,
		Digest:       v.Digest,
		Tags:         v.Tags,
		CreateTime:   timestamppb.New(v.CreateTime),
		SizeBytes:    v.SizeBytes,
		Cpus:         v.Cpus,
		MemoryMib:    v.MemoryMib,
		DiskMib:      v.DiskMib,
		FromSnapshot: v.StoredCaptureID != nil,
	}
}
