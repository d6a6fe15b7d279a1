package stack

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/daemon"
)

// startDeadline covers the first boot of the base template on a slow host.
const startDeadline = 10 * time.Minute

// supervise runs the stack until ctx ends or `airlock down` asks.
func supervise(ctx context.Context, dir string, ready func()) (err error) {
	lock, err := lockHome(dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	// Suspending goes on after ctx has ended, until `airlock down --force`.
	patience, force := context.WithCancel(context.WithoutCancel(ctx))
	defer force()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	control, err := listenControl(dir, stop, force)
	if err != nil {
		return err
	}

	p := &plan{dir: dir, exits: make(chan error, 1)}
	if err = p.start(ctx); err == nil {
		err = p.awaitReady(ctx)
	}
	var unsuspended error
	if err == nil {
		err = noteSettings(dir)
	}
	if err == nil {
		close(control.ready)
		ready()
		<-ctx.Done()
		unsuspended = p.suspendAll(patience)
	}
	p.stopSince(0)
	left, cleanup := clearWorkers(context.WithoutCancel(ctx), dir, patience.Err() != nil)
	if left > 0 {
		cleanup = errors.Join(cleanup, unsuspended, errLeft(left))
	}
	control.finish(cleanup, func() { lock.Close() })
	return errors.Join(err, cleanup)
}

// awaitReady waits until a create would be answered, from a pool if there is one.
func (p *plan) awaitReady(ctx context.Context) error {
	c, err := client.New(p.access.URL, p.access.APIKey)
	if err != nil {
		return err
	}
	defer c.Close()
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
	select {
	case <-p.workerHeard:
	case <-ctx.Done():
	}
	for ctx.Err() == nil {
		resp, err := c.ListPools(ctx, &airlockv1.ListPoolsRequest{})
		if err == nil {
			_, err = c.ListSecrets(ctx, &airlockv1.ListSecretsRequest{PageSize: 1})
		}
		if err == nil && (len(resp.Pools) == 0 || slices.ContainsFunc(resp.Pools, settled)) {
			return nil
		}
		daemon.Sleep(ctx, 50*time.Millisecond)
	}
	return context.Cause(ctx)
}

func settled(pool *airlockv1.Pool) bool {
	if pool.Problem != "" {
		slog.Warn("a pool cannot be filled; `airlock pool ls` says more", "template", pool.Template, "problem", pool.Problem)
	}
	return pool.Ready > 0 || pool.Problem != ""
}
