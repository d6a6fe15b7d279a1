package stack

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
)

// startDeadline covers the first boot of the base template on a slow host.
const startDeadline = 10 * time.Minute

// unfitPatience is how long an unfit worker is waited for, since its egress gateway may still be
// starting. After that the stack comes up without it, so that its owner can free the disk, say.
const unfitPatience = 30 * time.Second

// awaitReady waits until a create would be answered, from a pool if there is one.
// It does without the first key, which may have been revoked.
func (p *plan) awaitReady(ctx context.Context) error {
	scheduler, err := p.dial(p.scheduler, mtls.Scheduler)
	if err != nil {
		return err
	}
	defer scheduler.Close()
	broker, err := p.dial(p.broker, mtls.Broker)
	if err != nil {
		return err
	}
	defer broker.Close()
	gateway, err := client.New(p.access.URL, p.access.APIKey)
	if err != nil {
		return err
	}
	defer gateway.Close()

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	defer time.AfterFunc(startDeadline, func() {
		fail(fmt.Errorf("the stack was not ready within %s; see its logs in %s", startDeadline, p.dir))
	}).Stop()
	go func() {
		select {
		case err := <-p.exits:
			fail(err)
		case <-ctx.Done():
		}
	}()
	for began := time.Now(); ctx.Err() == nil; daemon.Sleep(ctx, 50*time.Millisecond) {
		if !workersReady(ctx, scheduler, time.Since(began) > unfitPatience) {
			continue
		}
		_, err1 := airlockv1.NewSecretServiceClient(broker).ListSecrets(ctx, &airlockv1.ListSecretsRequest{PageSize: 1})
		_, err2 := gateway.ListSecrets(ctx, &airlockv1.ListSecretsRequest{PageSize: 1})
		if err1 == nil && (err2 == nil || apierr.Refused(err2) && !apierr.Unavailable.Has(err2)) {
			return nil
		}
	}
	return context.Cause(ctx)
}

func workersReady(ctx context.Context, scheduler *grpc.ClientConn, evenUnfit bool) bool {
	workers, err1 := airlockv1.NewWorkerServiceClient(scheduler).ListWorkers(ctx, &airlockv1.ListWorkersRequest{PageSize: 1000})
	pools, err2 := airlockv1.NewPoolServiceClient(scheduler).ListPools(ctx, &airlockv1.ListPoolsRequest{})
	if err1 != nil || err2 != nil {
		return false
	}
	ready, open := 0, false
	for _, w := range workers.Workers {
		if w.State == airlockv1.Worker_READY && slices.Contains(workerNames(), w.Name) {
			ready, open = ready+1, open || !w.Draining
		}
		if evenUnfit && w.State == airlockv1.Worker_UNFIT && slices.Contains(workerNames(), w.Name) {
			slog.Warn("a worker cannot start sandboxes", "worker", w.Name, "problem", w.Problem)
			ready++
		}
	}
	kept := slices.DeleteFunc(pools.Pools, func(pool *airlockv1.Pool) bool { return pool.Size == 0 })
	return ready == len(workerNames()) && (!open || len(kept) == 0 || slices.ContainsFunc(kept, settled))
}

func settled(pool *airlockv1.Pool) bool {
	if pool.Problem != "" {
		slog.Warn("a pool cannot be filled; `airlock pool ls` says more", "template", pool.Template, "problem", pool.Problem)
	}
	return pool.Ready > 0 || pool.Problem != ""
}
