// Package templates keeps the names, tags and versions of tenants' templates.
package templates

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
)

// maxVersions bounds a tenant's versions and tags together.
const maxVersions = 10_000

// FindVersion follows a reference to one of a tenant's versions.
func FindVersion(ctx context.Context, q *db.Queries, tenant, text string) (db.VersionFindRow, template.Ref, error) {
	ref, ok := template.ParseRef(text)
	if ok {
		ref = ref.Tagged()
		v, err := q.VersionFind(ctx, db.VersionFindParams{TenantID: tenant, Name: ref.Name, Tag: ref.Tag, Digest: ref.Digest})
		if !errors.Is(err, pgx.ErrNoRows) {
			return v, ref, err
		}
	}
	return db.VersionFindRow{}, ref, errNoTemplate(ctx, q, tenant, text)
}

func errNoTemplate(ctx context.Context, q *db.Queries, tenant, text string) error {
	const shown = 10
	names := []string{template.Base}
	// The names are only a hint, so failing to read them is no error.
	rows, _ := q.VersionList(ctx, db.VersionListParams{TenantID: tenant, PageSize: paging.DefaultSize})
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

// ShapeOf is a version at its default size.
func ShapeOf(v db.VersionFindRow) shape.Shape {
	return shape.Shape{Template: v.Digest, CPUs: v.Cpus, MemoryMiB: v.MemoryMib, DiskMiB: v.DiskMib}
}

// Sized is a request that may give a size.
type Sized interface {
	GetCpus() int32
	GetMemoryMib() int32
	GetDiskMib() int32
}

// Resize lays a request's size over a template's. The gateway has refused an explicit zero.
func Resize(sh shape.Shape, req Sized) shape.Shape {
	sh.CPUs = cmp.Or(req.GetCpus(), sh.CPUs)
	sh.MemoryMiB = cmp.Or(req.GetMemoryMib(), sh.MemoryMiB)
	sh.DiskMiB = cmp.Or(req.GetDiskMib(), sh.DiskMiB)
	return sh
}

// Load gives a template as workers get it, and decoded.
func Load(ctx context.Context, q *db.Queries, digest string) (*fleetv1.StoredTemplate, *template.Version, error) {
	row, err := q.TemplateGet(ctx, digest)
	if errors.Is(err, pgx.ErrNoRows) {
		return nil, nil, apierr.NoTemplate.New("the template %s has just been removed", digest)
	}
	if err != nil {
		return nil, nil, err
	}
	egressCap, err := policy.ReadCap(row.EgressCap)
	if err != nil {
		return nil, nil, err
	}
	v, err := template.Decode(row.Encoded)
	return &fleetv1.StoredTemplate{Encoded: row.Encoded, StoreId: row.StoreID, EgressCap: egressCap}, v, err
}

// WarmStartOf gives nil for a template that has none, or is no longer on record.
func WarmStartOf(ctx context.Context, q *db.Queries, digest string) (*airlockv1.WarmStart, error) {
	_, v, err := Load(ctx, q, digest)
	if apierr.NoTemplate.Has(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return v.WarmStart, nil
}

// Publish names a version, and moves to it the tags that no one has moved since it was
// asked for. A nil time means now. The transaction must hold TemplatesLock.
func Publish(ctx context.Context, q *db.Queries, v db.VersionInsertParams, tags []string, asked *time.Time) error {
	added, err := q.VersionInsert(ctx, v)
	if err != nil {
		return err
	}
	for _, tag := range tags {
		err := q.TagSet(ctx, db.TagSetParams{TenantID: v.TenantID, Name: v.Name, Tag: tag, Digest: v.Digest, AskTime: asked})
		if err != nil {
			return err
		}
	}
	if added > 0 {
		if err := q.VersionCheckQuota(ctx, v.TenantID); err != nil {
			return err
		}
	}
	return CheckCount(ctx, q, v.TenantID, 0)
}

// CheckCount fails if a tenant has no room for so many more versions and tags.
func CheckCount(ctx context.Context, q *db.Queries, tenant string, more int64) error {
	count, err := q.VersionCount(ctx, tenant)
	if err != nil {
		return err
	}
	if count+more > maxVersions {
		return apierr.LimitReached.New(
			"that would make over %d versions and tags; remove some with `airlock template rm`", maxVersions)
	}
	return nil
}
