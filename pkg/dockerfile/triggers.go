package dockerfile

import (
	"errors"
	"fmt"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// maxTriggers bounds the ONBUILD instructions of one image.
const maxTriggers = 64

// ErrNoContext is the failure of a build whose instructions read a context that was not sent.
var ErrNoContext = errors.New("the build has no context; give it one with --context")

// ReadTriggers parses what an image's ONBUILD instructions have recorded.
func ReadTriggers(recorded []string) (commands []instructions.Command, _ error) {
	if len(recorded) > maxTriggers {
		return nil, fmt.Errorf("what it starts from has over %d ONBUILD instructions", maxTriggers)
	}
	for _, text := range recorded {
		command, err := readTrigger(text)
		if err != nil {
			return nil, fmt.Errorf("ONBUILD %.200s: %w", text, err)
		}
		commands = append(commands, command)
	}
	return commands, nil
}

func readTrigger(text string) (instructions.Command, error) {
	tree, err := parser.Parse(strings.NewReader(text))
	if err != nil {
		return nil, err
	}
	if len(tree.AST.Children) != 1 {
		return nil, errors.New("it is not one instruction")
	}
	if err := checkText(nil, tree.AST); err != nil {
		return nil, err
	}
	command, err := instructions.ParseCommand(tree.AST.Children[0])
	if err != nil {
		return nil, err
	}
	if _, chained := command.(*instructions.OnbuildCommand); chained {
		return nil, errors.New("ONBUILD cannot be chained")
	}
	_, err = sourcesOf(command)
	return command, err
}

// triggers are those that a stage leaves to the stages that start from it. A nil stage has none.
func (s *Stage) triggers() ([]instructions.Command, error) {
	if s == nil {
		return nil, nil
	}
	var recorded []string
	for _, command := range s.Commands {
		if c, ok := command.(*instructions.OnbuildCommand); ok {
			recorded = append(recorded, c.Expression)
		}
	}
	return ReadTriggers(recorded)
}
