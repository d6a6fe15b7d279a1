package builder

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/dockerfile"
	"github.com/airlock/airlock/pkg/rootfs"
)

// maxMatchBytes bounds the paths that the patterns of one instruction match.
const maxMatchBytes = 4 << 20

// parcel is the files that a step reads.
type parcel struct {
	// digest is known without a guest, so that a cached step needs none.
	digest string
	// fetch, if set, must come before write. It may open and close guests.
	fetch func() error
	write func(io.Writer) error
	// held is closed with it.
	held []io.Closer
}

func (p *parcel) close() {
	for _, c := range p.held {
		c.Close()
	}
}

// parcelOf takes what matches in a stage, or without a name in the context.
func (j *job) parcelOf(ctx context.Context, from string, patterns []string) (*parcel, error) {
	if from == "" {
		sources, err := j.inContext(ctx, "", patterns)
		if err != nil {
			return nil, err
		}
		p := new(parcel)
		return p, p.fill(ctx, sources)
	}
	s, err := j.from(ctx, from)
	if err != nil {
		return nil, err
	}
	return j.inStage(ctx, s, patterns)
}

func (j *job) inStage(ctx context.Context, s *stage, patterns []string) (*parcel, error) {
	f, err := rootfs.Scratch(j.dir)
	if err != nil {
		return nil, err
	}
	return &parcel{
		digest: keyOf(s.id(), patterns), held: []io.Closer{f},
		fetch: func() error {
			g, err := j.guestAt(ctx, s)
			if err != nil {
				return err
			}
			return g.carryOut(ctx, &agentv1.Step{Action: &agentv1.Step_Pack_{Pack: &agentv1.Step_Pack{Patterns: patterns}}}, &bounded{f, &j.parcelRoom, j.maxBytes})
		},
		write: func(w io.Writer) error { return copyAll(w, f) },
	}, nil
}

func copyAll(w io.Writer, f *os.File) error {
	_, err := f.Seek(0, io.SeekStart)
	if err == nil {
		_, err = io.Copy(w, f)
	}
	return err
}

func (p *parcel) fill(ctx context.Context, sources []rootfs.Source) (err error) {
	p.write = func(w io.Writer) error { return rootfs.WriteParcel(ctx, w, sources) }
	p.digest, err = rootfs.ParcelDigest(ctx, sources)
	return err
}

// inContext lets only a pattern with wildcards match nothing.
func (j *job) inContext(ctx context.Context, name string, patterns []string) (sources []rootfs.Source, err error) {
	if sum := cmp.Or(j.req.GetDockerfile().GetContexts()[name], j.req.GetDockerfile().GetContext()); (j.context == nil || j.contextSum != sum) && len(patterns) > 0 {
		if j.contextSum = sum; j.context != nil {
			j.context.Close()
		}
		if sum == "" {
			return nil, dockerfile.ErrNoContext
		}
		if j.context, err = j.readTree(ctx, rootfs.Plain, sum); err != nil {
			return nil, fmt.Errorf("the context: %w", err)
		}
	}
	room := maxMatchBytes
	for _, pattern := range patterns {
		matches, err := j.context.Glob(ctx, pattern, room)
		if err != nil || len(matches) == 0 && !strings.ContainsAny(pattern, "*?[") {
			return nil, cmp.Or(err, error(notInContext(pattern)))
		}
		for _, match := range matches {
			sources, room = append(sources, rootfs.Source{Tree: j.context, Path: match}), room-len(match)
		}
	}
	return sources, nil
}

// notInContext is the error for a path that the context lacks.
type notInContext string

func (path notInContext) Error() string {
	return fmt.Sprintf("the context has no %q; it may be in .dockerignore", string(path))
}
