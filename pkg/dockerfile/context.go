package dockerfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/airlock/airlock/pkg/filetree"
)

// PackContext writes a folder as a tar archive, less what its .dockerignore names. One
// beside the Dockerfile, and named after it, takes that one's place.
func PackContext(w io.Writer, dir, dockerfile string) error {
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return errors.Join(fmt.Errorf("the context %s is not a folder", dir), err)
	}
	name := dockerfile + ".dockerignore"
	content, err := os.ReadFile(name)
	if errors.Is(err, fs.ErrNotExist) {
		name = filepath.Join(dir, ".dockerignore")
		content, err = os.ReadFile(name)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	filter, err := readIgnore(content)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	_, err = filetree.PackSome(w, filetree.Source{Path: dir, Name: ".", FollowLink: true}, filter)
	return err
}

func readIgnore(content []byte) (filetree.Filter, error) {
	text, err := plainText(content)
	if err != nil {
		return nil, err
	}
	patterns, err := ignorefile.ReadAll(bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	matcher, err := patternmatcher.New(patterns)
	if err != nil {
		return nil, err
	}
	// Some patterns are only found wrong when they are used, and then nothing must be sent.
	for _, pattern := range patterns {
		if _, err := patternmatcher.MatchesOrParentMatches("x", []string{strings.TrimPrefix(pattern, "!")}); err != nil {
			return nil, fmt.Errorf("%q: %w", pattern, err)
		}
	}
	return func(name string) (pack, enter bool) {
		ignored, err := matcher.MatchesOrParentMatches(name)
		// An ignored folder may be huge, or closed to us.
		return !ignored && err == nil, slices.ContainsFunc(matcher.Patterns(), func(p *patternmatcher.Pattern) bool {
			fixed := p.String()
			if i := strings.IndexAny(fixed, `*?[\`); i >= 0 {
				fixed = fixed[:i]
				return p.Exclusion() && (strings.HasPrefix(fixed, name+"/") || strings.HasPrefix(name, fixed) && (strings.Contains(p.String()[i:], "/") || strings.Contains(p.String(), "**")))
			}
			return p.Exclusion() && strings.HasPrefix(fixed, name+"/")
		})
	}, nil
}
