// Package scheduler owns the record of every sandbox, places each on a worker,
// and reconciles the fleet with the record. This package only connects the parts
// under internal/, each of which has one job:
//
//	sandboxes  their lives: creating, changing state, snapshots and repairs
//	volumes    their record, and which sandboxes have them
//	fleet      what is heard of the workers, choosing one, and sending it orders
//	workers    their reports, losses, drains and identities
//	pools      the warm VMs that they should keep
//	admission  which pods of a Kubernetes cluster may join
//	tenants    quotas, keys and tokens
//	templates  names, tags and versions
//	builds     the queue, and all that builders call
//	egress     single rules, profiles, suggestions and approvals
//	logs       the audit log and the egress logs
//	collector  removing what nothing needs
//
// Callers are gateways, which have authenticated the user and checked each request's
// fields against the rules in its .proto file.
package scheduler

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/bus"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/services/scheduler/internal/builds"
	"github.com/airlock/airlock/services/scheduler/internal/collector"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/egress"
	"github.com/airlock/airlock/services/scheduler/internal/fleet"
	"github.com/airlock/airlock/services/scheduler/internal/jobs"
	"github.com/airlock/airlock/services/scheduler/internal/logs"
	"github.com/airlock/airlock/services/scheduler/internal/pools"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
	"github.com/airlock/airlock/services/scheduler/internal/templates"
	"github.com/airlock/airlock/services/scheduler/internal/tenants"
	"github.com/airlock/airlock/services/scheduler/internal/workers"
)

// Connections lead to all that is outside a scheduler. They stay the caller's to close.
type Connections struct {
	// Postgres serves sandboxes and the fleet. The other jobs open smaller pools like it.
	Postgres *pgxpool.Pool
	Bus      bus.SchedulerSide
	Store    objects.Store
	// Broker may be nil, and then templates and uploads are not encrypted.
	Broker fleetv1.TemplateKeyServiceClient
}

// Scheduler is a running scheduler.
type Scheduler struct {
	db         *database.Pools
	view       *fleet.View
	core       *sandboxes.Core
	builds     *builds.Builds
	pools      *pools.Service
	workers    *workers.Service
	hosts      *workers.Hosts
	eraser     *tenants.Eraser
	egressLogs *logs.Egress
	asks       *egress.Asks
	signers    *tenants.Signers
}

// Migrate brings the database's schema up to date.
func Migrate(ctx context.Context, postgres *pgxpool.Pool) error {
	// A migration takes a session's lock, as collection does.
	if err := database.CheckSessions(ctx, postgres); err != nil {
		return fmt.Errorf("check the database: %w", err)
	}
	if err := database.Migrate(ctx, postgres); err != nil {
		return fmt.Errorf("migrate the database: %w", err)
	}
	return nil
}

// Start runs a scheduler on a migrated database, until ctx ends. Close must follow that.
func Start(ctx context.Context, config Config, to Connections) (_ *Scheduler, err error) {
	s := &Scheduler{view: fleet.NewView()}
	if s.db, err = database.Split(ctx, to.Postgres); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	if err := (&tenants.Keys{DB: s.db.Tenants}).AddFirst(ctx, config.FirstKeySHA256); err != nil {
		return nil, err
	}
	runner := jobs.NewRunner(ctx)
	s.assemble(config, to, runner)

	reports := workers.NewReports(s.db.Core, s.view, to.Bus, s.core.Reconciler, config.LostAfter)
	if err := to.Bus.OnBeat(s.view.NoteBeat); err != nil {
		return nil, err
	}
	if err := to.Bus.OnReport(func(r *fleetv1.Report) *fleetv1.ReportReply { return reports.Answer(ctx, r) }); err != nil {
		return nil, err
	}
	to.Bus.RollCall()
	s.startChores(config, to, runner)
	return s, nil
}

// Close ends the connections that the scheduler has opened itself.
func (s *Scheduler) Close() { s.db.Close() }

func (s *Scheduler) assemble(config Config, to Connections, runner *jobs.Runner) {
	orders := fleet.NewOrders(to.Bus, s.view)
	s.core = sandboxes.New(s.db.Core, s.view, orders, runner, config.LostAfter)
	s.pools = &pools.Service{DB: s.db.Builds, View: s.view, Bus: to.Bus}
	s.signers = tenants.NewSigners(s.db.Tenants, config.Authority)
	s.egressLogs = &logs.Egress{DB: s.db.Logs}
	s.asks = egress.NewAsks(runner.Life(), s.db.Logs)
	s.workers = &workers.Service{
		Adopter:    s.core.Adopter,
		Identities: &workers.Identities{DB: s.db.Core, Authority: config.Authority, Life: config.IdentityLife},
		DB:         s.db.Core,
		View:       s.view,
		Bus:        to.Bus,
		Jobs:       runner,
		Mover:      s.core.Mover,
		Losses: &workers.Losses{
			DB:        s.db.Core,
			View:      s.view,
			Bus:       to.Bus,
			Jobs:      runner,
			Recovery:  s.core.Recovery,
			LostAfter: config.LostAfter,
		},
	}
	s.hosts = &workers.Hosts{DB: s.db.Core, Store: to.Store, Jobs: runner, Mover: s.core.Mover}
	s.eraser = &tenants.Eraser{DB: s.db.Tenants, Jobs: runner, Sandboxes: s.core.Transitions}
	s.builds = builds.New(builds.Config{
		DB:         s.db.Builds,
		Store:      to.Store,
		Broker:     to.Broker,
		Authority:  config.Authority,
		View:       s.view,
		Orders:     orders,
		Sandboxes:  s.core,
		Life:       runner.Life(),
		TagsMoved:  s.pools.FollowTags,
		CacheBytes: int64(config.BuildCacheMiB) << 20,
		PerTenant:  config.BuildsPerTenant,
	})
}

// startChores starts the work that no call and no report leads to.
func (s *Scheduler) startChores(config Config, to Connections, runner *jobs.Runner) {
	rows := &collector.Rows{DB: s.db.Storage, AuditLife: config.AuditLife}
	store := &collector.Objects{DB: s.db.Storage, Store: to.Store, View: s.view, Grace: config.Grace,
		BuildCacheLife: config.BuildCacheLife}
	runner.Every(time.Second, "lost workers", s.workers.Losses.Check)
	runner.Every(time.Second, "deadlines", s.core.Deadlines.Expire)
	runner.Every(time.Second, "resumes", s.core.Mover.ResumeWaiting)
	runner.Every(time.Second, "restarts", s.core.Restarter.RestartDue)
	runner.Every(time.Second, "failed sandboxes' disks", func(ctx context.Context) error {
		return s.core.Driver.StoreOldDisks(ctx, config.StoreFailedAfter)
	})
	runner.Every(10*time.Second, "long captures", s.core.Driver.ContinueLongCaptures)
	runner.Every(time.Second, "egress logs", s.egressLogs.Trim)
	runner.Every(time.Second, "stuck builds", s.builds.Watch.Check)
	runner.Every(time.Second, "builds' sandboxes", s.builds.Sandboxes.DeleteAbandoned)
	runner.Every(10*time.Second, "deleted tenants", s.eraser.Continue)
	runner.Every(time.Minute, "pruning", rows.Prune)
	// Collecting reads the whole store, which a scheduler that keeps restarting should not do each time.
	time.AfterFunc(store.Interval(), func() { runner.Every(store.Interval(), "collection", store.Collect) })
}

// directory puts the gateways' calls to several parts under one name.
type directory struct {
	fleetv1.UnsafeDirectoryServiceServer
	*tenants.Authenticator
	*tenants.Signers
	*logs.Audit
	*sandboxes.Directory
	*sandboxes.Enforcer
	*sandboxes.Helpers
	*sandboxes.Mover
}

// egressService puts the API's calls about a sandbox's egress under one name.
type egressService struct {
	airlockv1.UnsafeEgressServiceServer
	*logs.Egress
	*egress.Rules
	*egress.Suggester
}

// Register adds all of the scheduler's services to a server.
func (s *Scheduler) Register(server grpc.ServiceRegistrar) {
	audit := &logs.Audit{DB: s.db.Logs}
	airlockv1.RegisterSandboxServiceServer(server, s.core.Service)
	airlockv1.RegisterSnapshotServiceServer(server, s.core.Snapshots)
	airlockv1.RegisterVolumeServiceServer(server, s.core.Volumes)
	airlockv1.RegisterUsageServiceServer(server, s.core.Usage)
	airlockv1.RegisterWorkerServiceServer(server, s.workers)
	airlockv1.RegisterPoolServiceServer(server, s.pools)
	airlockv1.RegisterTenantServiceServer(server,
		&tenants.Service{DB: s.db.Tenants, Enforcer: s.core.Enforcer, Eraser: s.eraser})
	airlockv1.RegisterKeyServiceServer(server, &tenants.Keys{DB: s.db.Tenants})
	airlockv1.RegisterTokenServiceServer(server, &tenants.Tokens{DB: s.db.Tenants, Signers: s.signers})
	airlockv1.RegisterTemplateServiceServer(server, &templates.Service{DB: s.db.Builds, TagsMoved: s.pools.FollowTags})
	airlockv1.RegisterBuildServiceServer(server, s.builds.Service)
	airlockv1.RegisterAuditServiceServer(server, audit)
	airlockv1.RegisterEgressServiceServer(server, egressService{
		Egress:    s.egressLogs,
		Rules:     &egress.Rules{DB: s.db.Core, Enforcer: s.core.Enforcer},
		Suggester: &egress.Suggester{DB: s.db.Logs},
	})
	airlockv1.RegisterProfileServiceServer(server, &egress.Profiles{DB: s.db.Tenants, Enforcer: s.core.Enforcer})
	airlockv1.RegisterApprovalServiceServer(server, &egress.Approvals{DB: s.db.Core, Enforcer: s.core.Enforcer})

	fleetv1.RegisterBuilderServiceServer(server, s.builds.Builders)
	fleetv1.RegisterEgressLogServiceServer(server, s.egressLogs)
	fleetv1.RegisterAskServiceServer(server, s.asks)
	fleetv1.RegisterIdentityServiceServer(server, s.workers.Identities)
	fleetv1.RegisterHostServiceServer(server, s.hosts)
	fleetv1.RegisterDirectoryServiceServer(server, directory{
		Authenticator: &tenants.Authenticator{DB: s.db.Tenants},
		Signers:       s.signers,
		Audit:         audit,
		Directory:     s.core.Directory,
		Enforcer:      s.core.Enforcer,
		Helpers:       s.core.Helpers,
		Mover:         s.core.Mover,
	})
}
