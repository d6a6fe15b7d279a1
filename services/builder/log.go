package builder

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/dockerfile"
)

const (
	// maxOutputBytes of the steps' output are logged, with each entry counted as at least minEntryBytes.
	maxOutputBytes = 16 << 20
	minEntryBytes  = 256
	maxEntryBytes  = 32 << 10
	tailBytes      = 4 << 10

	batchEntries = 64
	sendInterval = 100 * time.Millisecond
	// beatInterval is also how soon a cancelled build stops.
	beatInterval = time.Second
	sendDeadline = 10 * time.Second
)

// buildLog sends a build's log on its way. That is also what keeps the claim alive.
type buildLog struct {
	scheduler fleetv1.BuilderServiceClient
	claim     *fleetv1.Claim
	added     daemon.Nudge

	mu sync.Mutex
	// position is that of the first of pending, and the first sending of these are on their way.
	position int64
	pending  []*airlockv1.BuildLogEntry
	sending  int
	logged   int
	// These are of the present step.
	title, tail string
	line        int
}

func newLog(scheduler fleetv1.BuilderServiceClient, claim *fleetv1.Claim, position int64) *buildLog {
	return &buildLog{scheduler: scheduler, claim: claim, position: position, added: daemon.NewNudge()}
}

func clip(text string, most int) string {
	if len(text) > most {
		text = text[:most] + "..."
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}

// add needs l.mu.
func (l *buildLog) add(kind airlockv1.BuildLogEntry_Kind, text string) {
	l.pending = append(l.pending, &airlockv1.BuildLogEntry{Time: timestamppb.Now(), Kind: kind, Text: text})
	l.added.Send()
}

// step begins one. line is zero unless it is a Dockerfile's.
func (l *buildLog) step(line int, title string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.title, l.line, l.tail = clip(title, 500), line, ""
	if line > 0 {
		title = fmt.Sprintf("line %d: %s", line, title)
	}
	l.add(airlockv1.BuildLogEntry_STEP, clip(title, 500))
}

func (l *buildLog) note(format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.add(airlockv1.BuildLogEntry_NOTE, clip(fmt.Sprintf(format, args...), tailBytes))
}

// Write takes a step's output. Past the limit it keeps only the end, for a failure to show.
func (l *buildLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	rest := strings.ToValidUTF8(string(p), "\uFFFD")
	l.tail += rest
	l.tail = l.tail[max(0, len(l.tail)-tailBytes):]
	for rest != "" && l.logged < maxOutputBytes {
		piece := strings.ToValidUTF8(rest[:min(len(rest), maxEntryBytes)], "")
		rest, l.logged = rest[len(piece):], l.logged+len(piece)
		if last := len(l.pending) - 1; last >= l.sending && l.pending[last].Kind == airlockv1.BuildLogEntry_OUTPUT && len(l.pending[last].Text)+len(piece) <= maxEntryBytes {
			l.pending[last].Text += piece
		} else {
			l.add(airlockv1.BuildLogEntry_OUTPUT, piece)
			l.logged += max(0, minEntryBytes-len(piece))
		}
		if l.logged >= maxOutputBytes {
			l.add(airlockv1.BuildLogEntry_NOTE, fmt.Sprintf("the log has reached %d MiB, so further output is left out", maxOutputBytes>>20))
		}
	}
	return len(p), nil
}

func (l *buildLog) failure(why error) *airlockv1.BuildFailure {
	l.mu.Lock()
	defer l.mu.Unlock()
	if at, ok := errors.AsType[*dockerfile.Error](why); ok {
		return &airlockv1.BuildFailure{Message: clip(explain(at.Cause), tailBytes), Line: int32(at.Line)}
	}
	return &airlockv1.BuildFailure{Message: clip(explain(why), tailBytes), Step: l.title, Line: int32(l.line), Output: strings.ToValidUTF8(l.tail, "")}
}

// send reports whether nothing is left.
func (l *buildLog) send(ctx context.Context) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, sendDeadline)
	defer cancel()
	l.mu.Lock()
	l.sending = min(len(l.pending), batchEntries)
	req := &fleetv1.ReportBuildRequest{Claim: l.claim, LogPosition: l.position, Entries: l.pending[:l.sending:l.sending]}
	l.mu.Unlock()
	if _, err := l.scheduler.ReportBuild(ctx, req); err != nil {
		return false, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.position, l.pending, l.sending = l.position+int64(l.sending), l.pending[l.sending:], 0
	return len(l.pending) == 0, nil
}

// keepSending calls unclaimed once the build is no longer ours. It goes on until flush,
// which sends what is left.
func (l *buildLog) keepSending(unclaimed func()) (flush func(context.Context)) {
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer daemon.Recover(ctx, "send a build's log", nil)
		for ctx.Err() == nil {
			empty, err := l.send(ctx)
			if apierr.NoBuild.Has(err) {
				unclaimed()
				return
			}
			if daemon.Sleep(ctx, sendInterval) && (empty || err != nil) {
				select {
				case <-l.added:
				case <-time.After(beatInterval):
				case <-ctx.Done():
				}
			}
		}
	}()
	return func(ctx context.Context) {
		stop()
		<-done
		for empty, err := l.send(ctx); !empty && err == nil; {
			empty, err = l.send(ctx)
		}
	}
}
