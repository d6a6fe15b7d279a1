// Package builder turns images, Dockerfiles and snapshots into templates. It parses
// all that users supply for that, so it has no privilege, no listener, and no way to
// the record or the object store but through the builds that the scheduler hands it.
// Whatever a Dockerfile runs, runs in a sandbox.
package builder

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/rootfs"
	"github.com/airlock/airlock/pkg/settings"
)

type builder struct {
	identity  *mtls.Identity
	scheduler fleetv1.BuilderServiceClient
	dialer    *outbound.Dialer
	// dir has the scratch files.
	dir      string
	maxBytes int64
}

// Run builds until ctx ends. Builds in progress then go back to the queue.
func Run(ctx context.Context) error {
	b := new(builder)
	var schedulers string
	var jobs, maxMiB int32
	var errs [6]error
	schedulers, errs[0] = settings.Required("AIRLOCK_SCHEDULER_ADDRESS")
	jobs, errs[1] = settings.Count("AIRLOCK_BUILDER_JOBS", 4)
	maxMiB, errs[2] = settings.MiB("AIRLOCK_TEMPLATE_MAX_SIZE", 16<<10)
	b.dir, errs[3] = settings.Folder("AIRLOCK_BUILDER_DIR", os.TempDir())
	b.dialer, errs[4] = outbound.FromEnv()
	b.identity, errs[5] = mtls.FromEnv(ctx, mtls.Builder)
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	probe, err := rootfs.Scratch(b.dir)
	if err != nil {
		return fmt.Errorf("AIRLOCK_BUILDER_DIR: %w", err)
	}
	probe.Close()
	conn, err := b.identity.Dial(schedulers, mtls.Scheduler)
	if err != nil {
		return err
	}
	defer conn.Close()
	b.scheduler, b.maxBytes = fleetv1.NewBuilderServiceClient(patient{conn}), int64(maxMiB)<<20
	daemon.Ready("jobs", jobs)
	var loops sync.WaitGroup
	for range jobs {
		loops.Go(func() { b.work(ctx) })
	}
	loops.Wait()
	return nil
}

func (b *builder) work(ctx context.Context) {
	for heard := true; ctx.Err() == nil; {
		taken, err := b.scheduler.TakeBuild(ctx, &fleetv1.TakeBuildRequest{})
		if heard != (err == nil) && ctx.Err() == nil {
			heard = err == nil
			slog.Info("contact with the scheduler changed", "heard", heard, "error", err)
		}
		if err != nil {
			daemon.Sleep(ctx, time.Second)
		} else if taken.Claim != nil {
			b.newJob(taken).run(ctx)
		}
	}
}

// patient has calls wait for a scheduler that is restarting.
type patient struct{ *grpc.ClientConn }

func (p patient) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	return p.ClientConn.Invoke(ctx, method, req, reply, append(opts, grpc.WaitForReady(true))...)
}

func (p patient) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return p.ClientConn.NewStream(ctx, desc, method, append(opts, grpc.WaitForReady(true))...)
}
