package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/machine"
)

// restarts compares a whole restart, the stop included, with a boot alone.
func (b *bench) restarts(ctx context.Context) error {
	if err := b.stack.FillPool(ctx, 0); err != nil {
		return err
	}
	return b.withBare(ctx, func(v *bare, m *machine.Machine) error {
		sb, err := b.create(ctx)
		if err = errors.Join(err, m.Destroy()); err != nil {
			return err
		}
		const ours, theirs = "restart and first true", "boot and first true, bare"
		got, err := b.inTurn(max(1, b.samples/3),
			step{ours, func() error {
				_, err := b.stack.Client.RestartSandbox(ctx, &airlockv1.RestartSandboxRequest{Id: sb.Id})
				return errors.Join(err, runTrue(ctx, b.stack.Client, sb.Id))
			}},
			step{theirs, func() (err error) {
				if m, err = v.host.BootSaved(ctx, v.hw, v.kernel, v.origin); err != nil {
					return err
				}
				return runTrue(ctx, airlockv1.NewProcessServiceClient(m.Agent()), "bare")
			}},
			step{"", func() error { return m.Destroy() }})
		b.report.atMost("restart / bare boot", got[ours]/got[theirs], 1.2)
		return errors.Join(err, b.remove(ctx, sb))
	})
}

// services compares pooled creates from the templates that start warm with those from base.
func (b *bench) services(ctx context.Context) error {
	if err := b.stack.FillPool(ctx, 0); err != nil {
		return err
	}
	if err := b.installFromMirror(ctx, "docker", "systemd"); err != nil {
		return err
	}
	templates := []string{"base", "docker", "systemd"}
	creates := map[string][]float64{}
	for range 2 * b.samples {
		for _, template := range templates {
			took, err := b.pooledCreate(ctx, template)
			if err != nil {
				return err
			}
			creates[template] = append(creates[template], took)
		}
	}
	base := b.report.add("pooled create from base", "ms", creates["base"])
	var err error
	for _, template := range templates[1:] {
		name := "pooled create from " + template
		b.report.atMost(name+" / base", b.report.add(name, "ms", creates[template])/base, 1.2)
		err = errors.Join(err, b.stack.FillPoolOf(ctx, template, 0))
	}
	return err
}

// pooledCreate leaves the pool full again, so that the next has the machine to itself.
func (b *bench) pooledCreate(ctx context.Context, template string) (float64, error) {
	if err := b.stack.FillPoolOf(ctx, template, 1); err != nil {
		return 0, err
	}
	start := time.Now()
	sb, err := b.stack.Client.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{Template: template})
	took := millisSince(start)
	if err != nil {
		return 0, err
	}
	if !sb.PoolHit {
		err = fmt.Errorf("a create from %s missed its full pool", template)
	}
	// The record of the pool lags behind the worker.
	time.Sleep(time.Second)
	return took, errors.Join(err, b.remove(ctx, sb), b.stack.FillPoolOf(ctx, template, 1))
}

// installFromMirror builds shipped templates with the mock hosts as Debian's archive.
func (b *bench) installFromMirror(ctx context.Context, templates ...string) error {
	server, err := b.mocks.Serve(http.FileServer(http.Dir(os.Getenv("AIRLOCK_TEST_BIN"))), func(string) {})
	if err != nil {
		return err
	}
	defer server.Close()
	const dockerfile = "FROM base\nCOPY <<END /etc/apt/sources.list\ndeb [trusted=yes] http://deb.debian.org/debs/ ./\nEND\n"
	dir := filepath.Join(b.dir, "mirrored")
	if err := errors.Join(os.Mkdir(dir, 0o700), os.WriteFile(dir+"/Dockerfile", []byte(dockerfile), 0o600)); err != nil {
		return err
	}
	if err := quietly(b.stack.Command(ctx, "template", "build", "mirrored", "--dockerfile", dir)); err != nil {
		return err
	}
	for _, template := range templates {
		if err := quietly(b.stack.Command(ctx, "template", "install", template, "--build-arg", "BASE=mirrored")); err != nil {
			return err
		}
	}
	return nil
}

// scp compares the real scp with airlock cp, each way.
func (b *bench) scp(ctx context.Context) error {
	config, local := filepath.Join(b.dir, "ssh-config"), filepath.Join(b.dir, "copied")
	text, err := b.stack.Command(ctx, "ssh-config").Output()
	if err = errors.Join(err, os.WriteFile(config, text, 0o600), writeRandom(local, 256*mib)); err != nil {
		return err
	}
	sb, err := b.create(ctx)
	if err != nil {
		return err
	}
	cp := func(from, to string) func() error {
		return func() error { return quietly(b.stack.Command(ctx, "cp", from, to)) }
	}
	scp := func(from, to string) func() error {
		return func() error {
			cmd := exec.CommandContext(ctx, "scp", "-F", config, from, to)
			cmd.Env = b.stack.Env
			return quietly(cmd)
		}
	}
	// Each upload makes a new file, and waits for no earlier one to be written back.
	removal := step{"", func() error {
		return failure(b.stack.Client.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sb.Id, Command: "rm -f /bench; sync"}))
	}}
	overCP, overSSH := sb.Id+":/bench", sb.Id+".airlock:/bench"
	const cpIn, cpOut, scpIn, scpOut = "cp of 256 MiB in", "cp of 256 MiB out", "scp of 256 MiB in", "scp of 256 MiB out"
	got, err := b.inTurn(max(1, b.samples/10),
		removal, step{cpIn, cp(local, overCP)}, step{cpOut, cp(overCP, local)},
		removal, step{scpIn, scp(local, overSSH)}, step{scpOut, scp(overSSH, local)})
	b.report.atLeast("scp / cp, rate in", got[cpIn]/got[scpIn], 0.7)
	b.report.atLeast("scp / cp, rate out", got[cpOut]/got[scpOut], 0.7)
	return errors.Join(err, b.remove(ctx, sb))
}

func writeRandom(path string, size int64) error {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = io.CopyN(f, rand.Reader, size)
	return errors.Join(err, f.Close())
}

// quietly shows a command's output only if it fails.
func quietly(cmd *exec.Cmd) error {
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", cmd, err, output)
	}
	return nil
}
