// Package sandboxes takes sandboxes through their lives. Postgres is the truth: a change
// is begun in the record, carried out by orders that are safe to repeat, and then
// finished or given up. So any scheduler can see it through, whoever began it.
//
// A create reads in one direction:
//
//	create.go            checks the request, and fills in a row
//	place.go             inserts the row on the best worker that has room
//	fleet/candidates.go  ranks the workers
//	start.go             orders the VM started, and records the outcome
//	fleet/orders.go      repeats an order until it is answered
package sandboxes

import (
	"context"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/volumes"
)

// Core holds one of each of the package's parts.
type Core struct {
	Adopter     *Adopter
	Creator     *Creator
	Deadlines   *Deadlines
	Directory   *Directory
	Driver      *Driver
	Enforcer    *Enforcer
	Helpers     *Helpers
	Mover       *Mover
	Reconciler  *Reconciler
	Recovery    *Recovery
	Restarter   *Restarter
	Snapshots   *Snapshots
	Transitions *Transitions
	Usage       *Usage
	Volumes     *Volumes
	// Service is the API's SandboxService.
	Service airlockv1.SandboxServiceServer
}

// service puts the calls of several parts under one name.
type service struct {
	airlockv1.UnsafeSandboxServiceServer
	*Creator
	*Restarter
	*Transitions
	*editor
	*forker
	*reader
	*resizer
	*rollbacks
}

// New connects the parts. A deadline that passed in an outage is held over for lostAfter.
func New(d *database.DB, view *fleet.View, orders *fleet.Orders, runner *jobs.Runner, lostAfter time.Duration) *Core {
	driver := &Driver{records: records{d}, view: view, orders: orders, jobs: runner, bursts: newBursts(records{d})}
	enforcer := &Enforcer{db: d, driver: driver}
	transitions := &Transitions{db: d, view: view, driver: driver, enforcer: enforcer}
	creator := &Creator{db: d, view: view, driver: driver}
	mover := &Mover{db: d, view: view, driver: driver, transitions: transitions}
	restarter := &Restarter{db: d, view: view, driver: driver, transitions: transitions}
	return &Core{
		Adopter:     &Adopter{db: d, view: view, orders: orders, driver: driver, enforcer: enforcer},
		Creator:     creator,
		Deadlines:   &Deadlines{db: d, driver: driver, holdOver: lostAfter},
		Directory:   &Directory{db: d, driver: driver, transitions: transitions},
		Driver:      driver,
		Enforcer:    enforcer,
		Helpers:     &Helpers{db: d, driver: driver, creator: creator, transitions: transitions},
		Mover:       mover,
		Reconciler:  &Reconciler{db: d, driver: driver, enforcer: enforcer, idleRules: idleRules{driver}},
		Recovery:    &Recovery{db: d, view: view},
		Restarter:   restarter,
		Snapshots:   &Snapshots{db: d, driver: driver, transitions: transitions},
		Transitions: transitions,
		Usage:       &Usage{db: d, orders: orders},
		Volumes:     &Volumes{Catalog: volumes.Catalog{DB: d}, driver: driver, transitions: transitions},
		Service: service{
			Creator:     creator,
			Restarter:   restarter,
			Transitions: transitions,
			editor:      &editor{db: d, enforcer: enforcer},
			forker:      &forker{db: d, jobs: runner, driver: driver, transitions: transitions, creator: creator},
			reader:      &reader{db: d},
			resizer: &resizer{
				db: d, view: view, driver: driver, transitions: transitions, restarter: restarter, mover: mover,
			},
			rollbacks: &rollbacks{view: view, orders: orders, transitions: transitions, mover: mover},
		},
	}
}

// AsTenant is for work that no call of the tenant's is behind, or that outlasts one.
func AsTenant(ctx context.Context, tenant string) context.Context {
	return metadata.NewIncomingContext(ctx, metadata.Pairs(rpcmeta.Tenant, tenant))
}

func tenantOf(ctx context.Context) string { return rpcmeta.Get(ctx, rpcmeta.Tenant) }
