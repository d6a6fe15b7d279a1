package rootfs

import (
	"archive/tar"
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"
)

// Selection takes a part of a source. Its patterns are those of .dockerignore.
type Selection struct {
	// Under, if set, makes the source a folder that has it at this relative path, which may be ".".
	Under string
	// Include, if set, matches all that is taken. Exclude matches what is left out. Both start
	// inside the source, with Under if there is one. A source that is a file is matched by its name.
	Include string
	Exclude []string
}

// chooser says whether to pack the entry of a name, and whether to look into it.
type chooser func(name string) (pack, enter bool)

// addSelected packs a source into the folder of its number.
func (p *packer) addSelected(s Source, number, name string, i *inode) (err error) {
	top := number + "/" + name
	start := top
	switch {
	case s.Under != "":
		top = number + "/root"
		start = path.Join(top, s.Under)
	case !i.isFolder():
		top = number
	}
	if p.choose, err = s.chooser(top); err != nil {
		return err
	}
	p.pending = nil
	for above := path.Dir(start); above != number; above = path.Dir(above) {
		implied := &inode{kind: tar.TypeDir, mode: 0o755, modTime: i.modTime, implied: true}
		p.pending = slices.Insert(p.pending, 0, p.header(above, implied))
	}
	return p.add(s.Tree, start, i)
}

// chooser gives nil if all is taken.
func (s Selection) chooser(top string) (chooser, error) {
	if s.Include == "" && len(s.Exclude) == 0 {
		return nil, nil
	}
	include, err := matcherOf([]string{cmp.Or(s.Include, "**")})
	if err != nil {
		return nil, err
	}
	exclude, err := matcherOf(s.Exclude)
	if err != nil {
		return nil, err
	}
	return func(name string) (pack, enter bool) {
		relative, below := strings.CutPrefix(name, top+"/")
		if !below {
			return true, true
		}
		included, _ := include.MatchesOrParentMatches(relative) // matcherOf has tried the patterns.
		excluded, _ := exclude.MatchesOrParentMatches(relative)
		return included && !excluded, !excluded || exclude.Exclusions()
	}, nil
}

func matcherOf(patterns []string) (*patternmatcher.PatternMatcher, error) {
	// Some patterns are only found wrong when they are used.
	for _, pattern := range patterns {
		if _, err := patternmatcher.MatchesOrParentMatches("x", []string{strings.TrimPrefix(pattern, "!")}); err != nil {
			return nil, fmt.Errorf("%q: %w", pattern, err)
		}
	}
	return patternmatcher.New(patterns)
}
