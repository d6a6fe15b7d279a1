package stack

import (
	"context"
	"errors"
)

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
