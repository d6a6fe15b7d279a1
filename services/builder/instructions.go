package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/dockerfile"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rawtext"
)

func (j *job) fromDockerfile(ctx context.Context, source *airlockv1.CreateBuildRequest_Dockerfile) (s *stage, err error) {
	if j.plan, err = dockerfile.Read(source.Content, source.Target, source.Args); err != nil {
		return nil, err
	}
	for _, name := range j.plan.UnusedArgs {
		j.log.note("the build argument %s is declared by no ARG", name)
	}
	for _, planned := range j.plan.Stages {
		j.log.step(dockerfile.LineOf(planned.Location), planned.SourceCode)
		if s = j.stages[planned.Parent]; s == nil {
			if s, err = j.source(ctx, planned.BaseName); err != nil {
				return nil, err
			}
		}
		s = s.clone()
		if err := j.runTriggers(ctx, s, dockerfile.LineOf(planned.Location)); err != nil {
			return nil, err
		}
		for _, command := range planned.Commands {
			j.log.step(dockerfile.LineOf(command.Location()), fmt.Sprint(command))
			if err := j.carryOut(ctx, s, command); err != nil {
				return nil, err
			}
		}
		j.stages[planned] = s
	}
	return s, nil
}

// runTriggers carries out the ONBUILD instructions of what a stage starts from, which it does not pass on.
func (j *job) runTriggers(ctx context.Context, s *stage, line int) error {
	triggers, err := dockerfile.ReadTriggers(s.config.OnBuild)
	if err != nil {
		return err
	}
	s.config.OnBuild = nil
	for _, command := range triggers {
		j.log.step(line, fmt.Sprint("ONBUILD ", command))
		if err := j.carryOut(ctx, s, command); err != nil {
			return err
		}
	}
	return nil
}

// from finds what --from names.
func (j *job) from(ctx context.Context, name string) (*stage, error) {
	if s := j.stages[j.plan.StageOf(name)]; s != nil {
		return s, nil
	}
	if j.plan.StageOf(name) != nil {
		return nil, fmt.Errorf("only an image's ONBUILD needs the stage %q, so it was not built; "+
			"have an instruction of the Dockerfile use it too", name)
	}
	return j.source(ctx, name)
}

func (j *job) carryOut(ctx context.Context, s *stage, command instructions.Command) (err error) {
	vars := s.vars()
	j.parcelRoom = j.maxBytes
	if c, ok := command.(*instructions.ArgCommand); ok {
		err = j.plan.Declare(c, vars, s.args)
	} else if c, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		err = c.Expand(j.plan.Expander(vars))
	}
	if c, ok := command.(instructions.SupportsSingleWordExpansionRaw); ok && err == nil {
		err = c.ExpandRaw(j.plan.RawExpander(vars))
	}
	if err != nil {
		return err
	}
	switch c := command.(type) {
	case *instructions.RunCommand:
		return j.runCommand(ctx, s, c)
	case *instructions.CopyCommand:
		return j.copy(ctx, s, copying{SourcesAndDest: c.SourcesAndDest, from: c.From, owner: c.Chown, mode: c.Chmod,
			choice: choice{parents: c.Parents, exclude: c.ExcludePatterns}})
	case *instructions.AddCommand:
		return j.copy(ctx, s, copying{SourcesAndDest: c.SourcesAndDest, add: c, owner: c.Chown, mode: c.Chmod,
			choice: choice{exclude: c.ExcludePatterns}})
	case *instructions.WorkdirCommand:
		s.config.Workdir = s.absolute(c.Path)
		step := &agentv1.Step{Action: &agentv1.Step_MakeFolder_{MakeFolder: &agentv1.Step_MakeFolder{Path: s.config.Workdir, Owner: s.config.User}}}
		return j.advance(ctx, s, wire(step), nil, func(g *guest) error { return g.do(ctx, step) })
	}
	if err := j.record(s, command); err != nil {
		return err
	}
	_, err = rawtext.DecodeEnv(s.vars())
	return err
}

func (s *stage) absolute(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.config.Workdir, name)
}

// argv puts the stage's shell before a command that is shell text.
func (s *stage) argv(c instructions.ShellDependantCmdLine) []string {
	switch {
	case !c.PrependShell:
		return c.CmdLine
	case len(s.config.Shell) > 0:
		return append(slices.Clone(s.config.Shell), strings.Join(c.CmdLine, " "))
	}
	return []string{"/bin/sh", "-c", strings.Join(c.CmdLine, " ")}
}

// record carries out the instructions that change no file.
func (j *job) record(s *stage, command instructions.Command) error {
	switch config := s.config; c := command.(type) {
	case *instructions.ArgCommand:
	case *instructions.EnvCommand:
		setPairs(config.Env, c.Env, c.Unset)
	case *instructions.LabelCommand:
		setPairs(config.Labels, c.Labels, c.Unset)
	case *instructions.MaintainerCommand:
		config.Labels["maintainer"] = c.Maintainer
	case *instructions.UserCommand:
		config.User = c.User
	case *instructions.ShellCommand:
		config.Shell = c.Shell
	case *instructions.CmdCommand:
		config.Cmd, s.hasCmd = s.argv(c.ShellDependantCmdLine), true
	case *instructions.EntrypointCommand:
		if config.Entrypoint = s.argv(c.ShellDependantCmdLine); !s.hasCmd {
			config.Cmd = nil
		}
	case *instructions.ExposeCommand:
		expand := j.plan.Expander(s.vars())
		for _, word := range c.Ports {
			expanded, _ := expand(word) // It is only recorded.
			for port := range strings.FieldsSeq(expanded) {
				number, protocol, _ := strings.Cut(port, "/")
				if config.ExposedPorts = append(config.ExposedPorts, number+"/"+cmp.Or(strings.ToLower(protocol), "tcp")); len(config.ExposedPorts) > math.MaxUint16 {
					return errors.New("it exposes more ports than there are")
				}
			}
		}
		config.ExposedPorts = union(config.ExposedPorts)
	case *instructions.VolumeCommand:
		if !c.Unset {
			config.Volumes = union(config.Volumes, c.Volumes...)
		} else {
			unset := union(c.Volumes)
			config.Volumes = slices.DeleteFunc(config.Volumes, func(v string) bool { _, found := slices.BinarySearch(unset, v); return found })
		}
	case *instructions.StopSignalCommand:
		config.StopSignal = c.Signal
	case *instructions.HealthCheckCommand:
		config.Healthcheck = c.Health.Test
	case *instructions.OnbuildCommand:
		config.OnBuild = append(config.OnBuild, c.Expression)
	default:
		return errors.New("this instruction is not supported")
	}
	if proto.Size(s.config) > limits.RequestBytes/2 {
		return errors.New("its labels and variables have grown too large")
	}
	return nil
}

func setPairs(into map[string]string, pairs instructions.KeyValuePairs, unset bool) {
	for _, pair := range pairs {
		if into[pair.Key] = pair.Value; unset {
			delete(into, pair.Key)
		}
	}
}

func union(list []string, more ...string) []string {
	return slices.Compact(slices.Sorted(slices.Values(append(list, more...))))
}
