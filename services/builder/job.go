package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/dockerfile"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/rootfs"
	"github.com/airlock/airlock/pkg/telemetry"
)

const (
	defaultTimeout = time.Hour
	// maxTries covers a worker or a scheduler that restarts. Each goes on from the cache.
	maxTries = 3
	// finishPatience is within the life of a claim, and stopPatience within a stop's.
	finishPatience = 15 * time.Second
	stopPatience   = 3 * time.Second
)

// job is one build. Only its log is used by several goroutines.
type job struct {
	*builder
	claim  *fleetv1.Claim
	tenant string
	req    *airlockv1.CreateBuildRequest
	log    *buildLog
	// made has the keys of the cache that it has set, which count even with no_cache.
	made map[string]bool

	// These last for one try.
	guests []*guest
	// context is the one that was read last, and contextSum names it.
	context    *rootfs.Tree
	contextSum string
	plan       *dockerfile.Plan
	stages     map[*dockerfile.Stage]*stage
	sources    map[string]*stage
	// parcelRoom is what the present instruction may still fetch from other stages.
	parcelRoom int64
}

func (b *builder) newJob(taken *fleetv1.TakeBuildResponse) *job {
	return &job{builder: b, claim: taken.Claim, tenant: taken.Tenant, req: taken.Request, made: map[string]bool{}, log: newLog(b.scheduler, taken.Claim, taken.LogPosition)}
}

func (j *job) run(life context.Context) {
	defer daemon.Recover(life, "run a build", nil)
	timeout := cmp.Or(j.req.Timeout.AsDuration(), defaultTimeout)
	ctx, cancel := context.WithTimeoutCause(life, timeout, fmt.Errorf("the build has taken over %s; give it a longer --timeout", timeout))
	defer cancel()
	ctx, unclaimed := context.WithCancel(ctx)
	defer unclaimed()
	flush := j.log.keepSending(unclaimed)
	// After a panic this stops the reports, so that the claim lapses. Otherwise it does nothing.
	flushed := false
	defer func() {
		if !flushed {
			flush(ctx)
		}
	}()
	ctx, end := telemetry.Phase(ctx, "build")

	result, err := j.tryHard(ctx)
	end(err)
	finish, patience := &fleetv1.FinishBuildRequest{Claim: j.claim}, finishPatience
	switch {
	case err == nil:
		finish.Template = result
	case life.Err() != nil:
		j.log.note("the builder is stopping, so the build goes back to the queue")
		patience = stopPatience
	default:
		finish.Failure = j.log.failure(cmp.Or(context.Cause(ctx), err))
	}
	last, cancel := context.WithTimeout(context.WithoutCancel(life), patience)
	defer cancel()
	j.closeAll(last)
	flush(last)
	flushed = true
	for {
		_, err := j.scheduler.FinishBuild(last, finish)
		if err == nil || apierr.NoBuild.Has(err) {
			return
		}
		if !daemon.Sleep(last, time.Second) {
			slog.Warn("a build's end was not recorded, so it will be built again", "build", j.claim.BuildId, "error", err)
			return
		}
	}
}

// passing are the failures that are neither the user's doing nor likely to last.
var passing = []apierr.Kind{apierr.Unavailable, apierr.Interrupted, apierr.StaleRoute, apierr.Asleep, apierr.SandboxSuspended, apierr.SandboxEnded}

func (j *job) tryHard(ctx context.Context) (*snapshotv1.Template, error) {
	for try := 1; ; try++ {
		result, err := j.try(ctx)
		kind, _ := apierr.KindOf(err)
		if err == nil || try == maxTries || !slices.Contains(passing, kind) && status.Code(err) != codes.Unavailable || !daemon.Sleep(ctx, time.Second) {
			return result, err
		}
		j.log.note("interrupted, and trying again: %s", explain(err))
		j.closeAll(ctx)
	}
}

func (j *job) try(ctx context.Context) (_ *snapshotv1.Template, err error) {
	// A parser's fault with one user's input must not end the others' builds.
	defer func() {
		if fault := recover(); fault != nil {
			slog.Error("a build panicked", "build", j.claim.BuildId, "panic", fault, "stack", string(debug.Stack()))
			err = errors.New("the builder could not handle this input; its log says more")
		}
	}()
	j.stages, j.sources = map[*dockerfile.Stage]*stage{}, map[string]*stage{}
	var s *stage
	switch source := j.req.Source.(type) {
	case *airlockv1.CreateBuildRequest_Image_:
		j.log.step(0, "reading "+cmp.Or(source.Image.Reference, "the archive"))
		s, err = j.fromImage(ctx, source.Image)
	case *airlockv1.CreateBuildRequest_Dockerfile_:
		s, err = j.fromDockerfile(ctx, source.Dockerfile)
	case *airlockv1.CreateBuildRequest_Snapshot_:
		j.log.step(0, "reading the snapshot "+source.Snapshot.Id)
		t, err := j.findSource(ctx, "")
		if err == nil && !source.Snapshot.FilesOnly {
			t.Root, t.Layer = "", ""
			return t, nil
		}
		if err == nil {
			s, err = j.fromTemplate(ctx, t)
		}
		if err != nil {
			return nil, err
		}
	default:
		err = errors.New("this builder does not know that kind of build; ask the operator to upgrade it")
	}
	if err != nil {
		return nil, err
	}
	return j.prove(ctx, s)
}

// prove shows that a stage starts as a template, which also leaves a worker ready for it.
func (j *job) prove(ctx context.Context, s *stage) (*snapshotv1.Template, error) {
	j.log.step(0, "starting the template")
	t, err := j.settle(ctx, s)
	if err != nil {
		return nil, err
	}
	j.closeAll(ctx)
	t.Config = s.config
	if t.WarmStart, err = warmStartOf(j.req, s); err != nil {
		return nil, err
	}
	if _, err := rawtext.DecodeEnv(t.Config.Env); err != nil {
		return nil, err
	}
	_, err = j.openSandbox(ctx, &fleetv1.OpenSandboxRequest{Template: t, Trial: true})
	return t, err
}

func (j *job) closeAll(ctx context.Context) {
	for len(j.guests) > 0 {
		j.closeOldestGuest(ctx)
	}
	if j.context != nil {
		j.context.Close()
		j.context, j.contextSum = nil, ""
	}
}

// explain leaves out gRPC's preamble, wherever a call's error has been wrapped.
func explain(err error) string {
	text := err.Error()
	if before, rest, ok := strings.Cut(text, "rpc error: code = "); ok {
		_, after, _ := strings.Cut(rest, " desc = ")
		return before + after
	}
	return text
}
