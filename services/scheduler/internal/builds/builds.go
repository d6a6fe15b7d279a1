// Package builds queues builds of templates, and serves the builders that carry them
// out: their claims, their sources, their sandboxes and their cache.
package builds

import (
	"context"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

// Config is what builds need of the scheduler.
type Config struct {
	DB    *database.DB
	Store objects.Store
	// Broker may be nil, and then nothing is encrypted.
	Broker    fleetv1.TemplateKeyServiceClient
	Authority *authority.Authority
	View      *fleet.View
	Orders    *fleet.Orders
	Sandboxes *sandboxes.Core
	// Life ends when the scheduler stops.
	Life context.Context
	// TagsMoved is called after a build has ended.
	TagsMoved func(ctx context.Context, tenant string)
	// CacheBytes bounds each tenant's build cache, and PerTenant its builds that run at once.
	CacheBytes int64
	PerTenant  int32
}

// Builds holds one of each of the package's parts.
type Builds struct {
	// Service is the API's BuildService.
	Service airlockv1.BuildServiceServer
	// Builders is what builders call.
	Builders  fleetv1.BuilderServiceServer
	Sandboxes *Sandboxes
	Watch     *Watch
}

type buildService struct {
	airlockv1.UnsafeBuildServiceServer
	*requests
	*uploads
}

type builderService struct {
	fleetv1.UnsafeBuilderServiceServer
	*queue
	*cache
	*sources
	*Sandboxes
}

// New connects the parts.
func New(c Config) *Builds {
	queued := daemon.NewNudge()
	stored := &blobs{db: c.DB, store: c.Store, broker: c.Broker, view: c.View, cacheBytes: c.CacheBytes}
	forSteps := &Sandboxes{
		db:          c.DB,
		creator:     c.Sandboxes.Creator,
		transitions: c.Sandboxes.Transitions,
		directory:   c.Sandboxes.Directory,
	}
	return &Builds{
		Service: buildService{
			requests: &requests{db: c.DB, authority: c.Authority, sandboxes: forSteps, queued: queued},
			uploads:  &uploads{blobs: stored, inProgress: map[string]uploadTotal{}},
		},
		Builders: builderService{
			queue: &queue{
				db:        c.DB,
				authority: c.Authority,
				life:      c.Life,
				queued:    queued,
				perTenant: c.PerTenant,
				tagsMoved: c.TagsMoved,
			},
			cache:     &cache{blobs: stored},
			sources:   &sources{db: c.DB, store: c.Store, blobs: stored, view: c.View, orders: c.Orders},
			Sandboxes: forSteps,
		},
		Sandboxes: forSteps,
		Watch:     &Watch{db: c.DB},
	}
}
