package worker

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/shape"
)

const (
	// failuresBeforeTest is how many starts must fail in a row before the worker tests itself.
	failuresBeforeTest = 3
	// selfTestInterval spaces those tests.
	selfTestInterval = 10 * time.Second
	// maxProblemBytes keeps a heartbeat small.
	maxProblemBytes = 300
)

// Unfit says why the worker cannot start sandboxes now. It is empty if it can.
func (w *Worker) Unfit() string {
	switch {
	case w.leaving.Load():
		return "it is stopping"
	case w.pressed.Load():
		return "its memory is nearly full"
	case w.egress.lost.Load():
		return "its egress gateway does not answer"
	case w.host.Disk().Free <= 0:
		return "its disk is nearly full"
	}
	return w.fitness.problem()
}

// health also waits for a scheduler's first answer, so that an upgrade with wrong settings stops at one worker.
func (w *Worker) health() string {
	select {
	case <-w.heard:
		return w.Unfit()
	default:
		return "no scheduler has answered it yet"
	}
}

// fitness finds out whether starts fail by the worker's own fault. A tenant can make its
// own starts fail at will, so failures only lead to a test with the worker's own template.
type fitness struct {
	origins  Origins
	onChange func()
	testNow  daemon.Nudge

	mu       sync.Mutex
	failures int
	// failedTest is the error of the last test.
	failedTest error
}

func (f *fitness) problem() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.failedTest == nil {
		return ""
	}
	cause := apierr.Message(f.failedTest)
	return "its VMs do not start: " + strings.ToValidUTF8(cause[:min(len(cause), maxProblemBytes)], "?")
}

// noteStart takes in how a start went.
func (f *fitness) noteStart(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err == nil {
		f.failures = 0
		return
	}
	f.failures++
	if f.failures >= failuresBeforeTest {
		f.testNow.Send()
	}
}

// run tests when asked to, and then again until a test passes.
func (f *fitness) run(ctx context.Context) {
	for {
		select {
		case <-f.testNow:
		case <-ctx.Done():
			return
		}
		err := f.test(ctx)
		if ctx.Err() != nil {
			return
		}
		f.noteTest(err)
		daemon.Sleep(ctx, selfTestInterval)
	}
}

func (f *fitness) test(ctx context.Context) (err error) {
	defer daemon.Recover(ctx, "self-test", &err)
	ctx, cancel := context.WithTimeout(ctx, startDeadline)
	defer cancel()
	vm, err := f.origins.Start(ctx, shape.Default, nil)
	if err != nil {
		return err
	}
	return vm.Destroy()
}

func (f *fitness) noteTest(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if (err == nil) != (f.failedTest == nil) {
		slog.Warn("the outcome of the worker's self-test changed", "passed", err == nil, "error", err)
		f.onChange()
	}
	f.failedTest = err
	if err != nil {
		f.testNow.Send()
	} else {
		f.failures = 0
	}
}
