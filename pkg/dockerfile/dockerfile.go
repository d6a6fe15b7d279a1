// Package dockerfile reads Dockerfiles and their contexts. It runs nothing.
package dockerfile

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxInstructions keeps a stage's steps within the layers that overlayfs takes.
const maxInstructions = 480

// Error is what is wrong with a line.
type Error struct {
	Line  int
	Cause error
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Cause) }
func (e *Error) Unwrap() error { return e.Cause }

// LineOf is where an instruction starts.
func LineOf(location []parser.Range) int {
	if len(location) == 0 {
		return 1
	}
	return max(1, location[0].Start.Line)
}

func located(err error) error {
	if at, ok := errors.AsType[*parser.LocationError](err); ok && len(at.Locations) > 0 {
		return &Error{LineOf(at.Locations[0]), errors.New(parsePreamble.ReplaceAllString(err.Error(), ""))}
	}
	return &Error{1, err}
}

var parsePreamble = regexp.MustCompile(`^dockerfile parse error on line \d+: `)

// plainText undoes what editors on Windows do.
func plainText(content []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	return bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), err
}

// Plan is the part of a Dockerfile that one target needs. Expanding its instructions changes them.
type Plan struct {
	// Stages has each after those that it needs, and the target last.
	Stages []*Stage
	// Images are the images and templates that they name.
	Images []string
	// UsesContext is unset if no instruction reads it.
	UsesContext bool
	// UnusedArgs were given, and are declared nowhere.
	UnusedArgs []string

	all         []*Stage
	escape      rune
	given, args Vars
	expanded    int
}

// Stage is a FROM and what follows it.
type Stage struct {
	instructions.Stage
	// Parent is nil where it starts from BaseName, which has been expanded.
	Parent *Stage

	index         int
	planned, busy bool
}

// Read refuses at once whatever in the target's stages cannot be built.
func Read(content []byte, target string, args map[string]string) (*Plan, error) {
	text, err := plainText(content)
	if err != nil {
		return nil, located(err)
	}
	tree, err := parser.Parse(bytes.NewReader(text))
	if err == nil {
		err = checkText(text, tree.AST)
	}
	if err != nil {
		return nil, located(err)
	}
	stages, globals, err := instructions.Parse(tree.AST, nil)
	if err == nil && len(stages) == 0 {
		err = errors.New("there is no FROM")
	}
	if err != nil {
		return nil, located(err)
	}
	p := &Plan{escape: tree.EscapeToken, given: args, args: platformArgs()}
	unused := maps.Clone(args)
	for _, global := range globals {
		if err := p.Declare(&global, p.args, p.args); err != nil {
			return nil, &Error{LineOf(global.Location()), err}
		}
		forget(unused, &global)
	}
	for i, s := range stages {
		p.all = append(p.all, &Stage{Stage: s, index: i})
		for _, c := range s.Commands {
			forget(unused, c)
		}
	}
	p.UnusedArgs = slices.Sorted(maps.Keys(unused))
	last := p.all[len(p.all)-1]
	if target != "" {
		if last = p.named(target, len(p.all)); last == nil {
			return nil, fmt.Errorf("the Dockerfile has no stage %q", target)
		}
	}
	return p, p.add(last)
}

func forget(unused map[string]string, c instructions.Command) {
	if arg, ok := c.(*instructions.ArgCommand); ok {
		for _, a := range arg.Args {
			delete(unused, a.Key)
		}
	}
}

func checkText(text []byte, tree *parser.Node) error {
	if syntax, _, at, ok := parser.DetectSyntax(text); ok && !strings.Contains(syntax, "docker/dockerfile") {
		return parser.WithLocation(fmt.Errorf("the syntax %q is not supported; only that of docker/dockerfile is", syntax), at)
	}
	for i, node := range tree.Children {
		if i == maxInstructions {
			return parser.WithLocation(fmt.Errorf("a Dockerfile has at most %d instructions", maxInstructions), node.Location())
		}
		whole := node.Original
		for _, heredoc := range node.Heredocs {
			whole += heredoc.Content
		}
		if !utf8.ValidString(whole) || strings.Contains(whole, "\x00") {
			return parser.WithLocation(errors.New("it is not UTF-8 text; save the file as UTF-8"), node.Location())
		}
	}
	return nil
}

// named looks among the first n stages.
func (p *Plan) named(name string, n int) *Stage {
	for _, s := range slices.Backward(p.all[:n]) {
		if strings.EqualFold(s.Name, name) && name != "" {
			return s
		}
	}
	return nil
}

// StageOf finds what --from names, unless that is an image or a template.
func (p *Plan) StageOf(from string) *Stage {
	if i, err := strconv.Atoi(from); err == nil && i >= 0 && i < len(p.all) {
		return p.all[i]
	}
	return p.named(from, len(p.all))
}

func (p *Plan) add(s *Stage) error {
	if s.planned {
		return nil
	}
	if s.busy {
		return &Error{LineOf(s.Location), errors.New("this stage needs itself")}
	}
	s.busy = true
	if err := p.checkFrom(s); err != nil {
		return &Error{LineOf(s.Location), err}
	}
	needs := []*Stage{p.named(s.BaseName, s.index)}
	if s.Parent = needs[0]; s.Parent == nil {
		p.Images = append(p.Images, s.BaseName)
	}
	triggers, err := s.Parent.triggers()
	if err != nil {
		return &Error{LineOf(s.Location), err}
	}
	for _, c := range append(triggers, s.Commands...) {
		sources, err := sourcesOf(c)
		if err != nil {
			return &Error{LineOf(c.Location()), err}
		}
		for _, from := range sources {
			if needs = append(needs, p.StageOf(from)); from == "" {
				p.UsesContext = true
			} else if p.StageOf(from) == nil {
				p.Images = append(p.Images, from)
			}
		}
	}
	for _, need := range needs {
		if need == nil {
			continue
		}
		if err := p.add(need); err != nil {
			return err
		}
	}
	s.planned, p.Stages = true, append(p.Stages, s)
	return nil
}
