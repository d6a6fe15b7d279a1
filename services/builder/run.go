package builder

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/dockerfile"
)

const maxMounts = 64

func (j *job) runCommand(ctx context.Context, s *stage, c *instructions.RunCommand) error {
	run := &agentv1.Step_Run{Env: s.vars(), Workdir: s.config.Workdir, User: s.config.User, Offline: instructions.GetNetwork(c) == instructions.NetworkNone}
	for variable, secret := range j.req.Secrets {
		run.Env[variable] = credential.Placeholder(secret)
	}
	if setCommand(run, s, c.ShellDependantCmdLine); len(run.Argv) == 0 && run.Script == "" {
		return errors.New("it has no command")
	}
	if len(instructions.GetMounts(c)) > maxMounts {
		return fmt.Errorf("it has over %d mounts", maxMounts)
	}
	bound := map[*agentv1.Step_Mount]*parcel{}
	var reads []*parcel
	for _, m := range instructions.GetMounts(c) {
		mount, err := j.mountOf(s, m, run.Env)
		if err == nil && m.Type == instructions.MountTypeBind {
			if bound[mount], err = j.parcelOf(ctx, m.From, []string{cmp.Or(m.Source, "/")}); err == nil {
				defer bound[mount].close()
				reads = append(reads, bound[mount])
			}
		}
		if err != nil {
			return err
		}
		if mount != nil {
			run.Mounts = append(run.Mounts, mount)
		}
	}
	return j.advance(ctx, s, wire(run), reads, func(g *guest) (err error) {
		for _, m := range run.Mounts {
			if p := bound[m]; p != nil {
				m.Parcel, err = g.send(ctx, p.write)
			} else if m.Kind == agentv1.Step_Mount_CACHE {
				m.Parcel, err = g.fillCache(ctx, m.Text)
			}
			if err != nil {
				return err
			}
		}
		err = g.do(ctx, &agentv1.Step{Action: &agentv1.Step_Run_{Run: run}})
		for _, m := range run.Mounts {
			if m.Kind == agentv1.Step_Mount_CACHE && !m.ReadOnly && err == nil {
				_, err = j.produce(ctx, m.Text, func(f *os.File) error {
					return g.read(ctx, &agentv1.Step{Action: &agentv1.Step_PackCache{PackCache: m.Text}}, f)
				})
			}
		}
		return err
	})
}

// setCommand makes a lone heredoc the script. Others are left for the shell to read.
func setCommand(run *agentv1.Step_Run, s *stage, c instructions.ShellDependantCmdLine) {
	if len(c.Files) > 0 {
		line := strings.Join(c.CmdLine, " ")
		if lone, _ := parser.ParseHeredoc(line); lone == nil {
			for _, file := range c.Files {
				line += "\n" + file.Data + file.Name
			}
		} else if line = c.Files[0].Data; c.Files[0].Chomp {
			line = parser.ChompHeredocContent(line)
		}
		if c.CmdLine = []string{line}; strings.HasPrefix(line, "#!") {
			run.Script = line
			return
		}
	}
	run.Argv = s.argv(c)
}

// mountOf gives nil for a secret that is no file. One that is a variable goes into env.
func (j *job) mountOf(s *stage, m *instructions.Mount, env map[string]string) (*agentv1.Step_Mount, error) {
	number := func(given *uint64, unset uint32) uint32 {
		if given == nil {
			return unset
		}
		return uint32(*given)
	}
	mount := &agentv1.Step_Mount{Target: s.absolute(m.Target), ReadOnly: m.ReadOnly, Uid: number(m.UID, 0), Gid: number(m.GID, 0), SizeBytes: m.SizeLimit}
	switch m.Type {
	case instructions.MountTypeBind:
		mount.Kind = agentv1.Step_Mount_BIND
	case instructions.MountTypeTmpfs:
		mount.Kind = agentv1.Step_Mount_TMPFS
	case instructions.MountTypeCache:
		mount.Kind, mount.Mode, mount.Text = agentv1.Step_Mount_CACHE, number(m.Mode, 0o755), keyOf("cache", cmp.Or(m.CacheID, mount.Target))
	case instructions.MountTypeSecret:
		id := cmp.Or(m.CacheID, m.Source, path.Base(m.Target))
		secret := j.req.Secrets[id]
		if secret == "" && m.Required {
			return nil, fmt.Errorf("it needs the secret %s; give the build --secret %[1]s=NAME", id)
		}
		if secret == "" {
			j.log.note("the build has no --secret %s, so that mount is left out", id)
			return nil, nil
		}
		mount.Kind, mount.Mode, mount.Text = agentv1.Step_Mount_SECRET, number(m.Mode, 0o400), credential.Placeholder(secret)
		if m.Env != nil {
			if env[cmp.Or(*m.Env, id)] = mount.Text; m.Target == "" {
				return nil, nil
			}
		}
		if m.Target == "" {
			mount.Target = "/run/secrets/" + path.Base(id)
		}
	}
	if mount.Target == "/" {
		return nil, errors.New("a mount needs a target other than /")
	}
	return mount, dockerfile.CheckMount(m)
}

// fillCache gives a guest what earlier builds left in a cache mount, the first time.
func (g *guest) fillCache(ctx context.Context, key string) (*agentv1.Step_Parcel, error) {
	if g.caches[key] {
		return nil, nil
	}
	g.caches[key] = true
	sum, err := g.cached(ctx, key)
	if sum == "" {
		return nil, err
	}
	return g.send(ctx, func(w io.Writer) error {
		return g.readBlob(ctx, sum, func(r io.Reader) error {
			_, err := io.Copy(w, r)
			return err
		})
	})
}
