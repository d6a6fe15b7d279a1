package dockerfile

import (
	"errors"
	"maps"
	"regexp"
	"slices"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/airlock/airlock/pkg/limits"
)

// Vars are the variables that an instruction sees.
type Vars map[string]string

// Get implements shell.EnvGetter.
func (v Vars) Get(name string) (string, bool) {
	value, ok := v[name]
	return value, ok
}

// Keys implements shell.EnvGetter.
func (v Vars) Keys() []string { return slices.Collect(maps.Keys(v)) }

func platformArgs() Vars {
	args := Vars{}
	for _, side := range []string{"BUILD", "TARGET"} {
		args[side+"PLATFORM"], args[side+"OS"], args[side+"ARCH"], args[side+"VARIANT"] = "linux/amd64", "linux", "amd64", ""
	}
	return args
}

// Expander replaces variables in a word, and takes its quotes off.
func (p *Plan) Expander(vars Vars) instructions.SingleWordExpander { return p.expander(vars, false) }

// RawExpander is for heredocs, whose quotes stay.
func (p *Plan) RawExpander(vars Vars) instructions.SingleWordExpander { return p.expander(vars, true) }

func (p *Plan) expander(vars Vars, keepQuotes bool) instructions.SingleWordExpander {
	lex := shell.NewLex(p.escape)
	lex.SkipProcessQuotes = keepQuotes
	return func(word string) (string, error) {
		if p.expanded+growth(word, vars) > maxExpandedBytes {
			return "", errGrowth
		}
		expanded, _, err := lex.ProcessWord(word, vars)
		p.expanded += len(expanded)
		return expanded, err
	}
}

// Declare carries out an ARG: its value is the one given, or its own, or that from before the first FROM.
func (p *Plan) Declare(c *instructions.ArgCommand, seen, into Vars) (err error) {
	for _, arg := range c.Args {
		value, ok := p.given[arg.Key]
		if !ok && arg.Value != nil {
			if value, err = p.Expander(seen)(*arg.Value); err != nil {
				return err
			}
		} else if !ok {
			if value, ok = p.args[arg.Key]; !ok {
				continue
			}
		}
		if into[arg.Key], seen[arg.Key] = value, value; len(value) > limits.ArgumentBytes {
			return errGrowth
		}
	}
	return nil
}

// maxExpandedBytes is for a whole Dockerfile, since a few lines can double a variable or repeat it.
const maxExpandedBytes = 16 << 20

var (
	errGrowth = errors.New("its variables expand to too much")
	// A replacement puts one variable in at each place in another.
	variable = regexp.MustCompile(`^\$\{?(\p{Nd}+|[-@*#?$!]|[\pL\p{Nd}_]+)(//)?`)
)

// growth bounds an expansion before it is made.
func growth(word string, vars Vars) int {
	size, factor := len(word), 1
	for i := range word {
		// At every dollar, since an escaped one may come right before the next.
		if word[i] != '$' {
			continue
		}
		m := variable.FindStringSubmatch(word[i:])
		if m == nil {
			continue
		}
		if size += len(vars[m[1]]); m[2] != "" {
			factor = min(factor*(len(vars[m[1]])+1), maxExpandedBytes)
		}
	}
	return min(size, maxExpandedBytes+1) * factor
}
