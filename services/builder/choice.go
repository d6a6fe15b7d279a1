package builder

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/airlock/airlock/pkg/dockerfile"
	"github.com/airlock/airlock/pkg/rootfs"
)

// choice is a COPY's --parents and --exclude.
type choice struct {
	parents bool
	exclude []string
}

// split gives the path to look for, and what to take of each match.
func (c choice) split(pattern string) (string, rootfs.Selection) {
	if !c.parents {
		return pattern, rootfs.Selection{Exclude: c.exclude}
	}
	p := dockerfile.ParseParents(pattern)
	return p.Fixed, rootfs.Selection{Under: p.Under, Include: p.Pattern, Exclude: c.exclude}
}

func (j *job) chooseInContext(ctx context.Context, name string, patterns []string, c choice) ([]rootfs.Source, error) {
	if !c.parents {
		sources, err := j.inContext(ctx, name, patterns)
		for i := range sources {
			sources[i].Exclude = c.exclude
		}
		return sources, err
	}
	var sources []rootfs.Source
	for _, pattern := range patterns {
		fixed, selection := c.split(pattern)
		found, err := j.inContext(ctx, name, []string{fixed})
		// A pattern with wildcards may match nothing, even if its folder is missing.
		if err != nil && (selection.Include == "" || !errors.As(err, new(notInContext))) {
			return nil, err
		}
		for _, source := range found {
			source.Selection = selection
			sources = append(sources, source)
		}
	}
	return sources, nil
}

// chooseInStage has a guest send all that might be chosen, and chooses here as for the context.
func (j *job) chooseInStage(ctx context.Context, s *stage, patterns []string, c choice) (*parcel, error) {
	if !c.parents && len(c.exclude) == 0 {
		return j.inStage(ctx, s, patterns)
	}
	paths := make([]string, len(patterns))
	selections := make([]rootfs.Selection, len(patterns))
	for i, pattern := range patterns {
		paths[i], selections[i] = c.split(pattern)
	}
	whole, err := j.inStage(ctx, s, paths)
	if err != nil {
		return nil, err
	}
	tree, err := rootfs.New(j.dir, j.maxBytes)
	if err != nil {
		whole.close()
		return nil, err
	}
	return &parcel{
		digest: keyOf(whole.digest, patterns, fmt.Sprint(c.parents), c.exclude),
		held:   append(whole.held, tree),
		fetch:  whole.fetch,
		write: func(w io.Writer) error {
			sources, err := sourcesIn(ctx, tree, whole, selections)
			if err != nil {
				return err
			}
			return rootfs.WriteParcel(ctx, w, sources)
		},
	}, nil
}

// sourcesIn reads a parcel into a tree. With --parents it has one source for each selection, and otherwise they are alike.
func sourcesIn(
	ctx context.Context, tree *rootfs.Tree, p *parcel, selections []rootfs.Selection,
) (sources []rootfs.Source, _ error) {
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(writeParcel(ctx, w, p.write)) }()
	if err := tree.Apply(ctx, r, rootfs.Plain); err != nil {
		return nil, err
	}
	for n := 0; ; n++ {
		found, err := tree.Glob(ctx, fmt.Sprint(n, "/*"), maxMatchBytes)
		if err != nil || len(found) == 0 {
			return sources, err
		}
		selection := selections[min(n, len(selections)-1)]
		sources = append(sources, rootfs.Source{Tree: tree, Path: found[0], KeepOwners: true, Selection: selection})
	}
}
