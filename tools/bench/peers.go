package main

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"syscall"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/image"
)

// peer gives run once it has worked, which also warms it. Otherwise it names the peer as missing.
func (b *bench) peer(name string, run func() error, err error) func() error {
	if err == nil {
		err = run()
	}
	if err != nil {
		b.report.Missing = append(b.report.Missing, name+": "+err.Error())
		return nil
	}
	return run
}

// dockerRun's daemon lasts as long as ctx.
func (b *bench) dockerRun(ctx context.Context) func() error {
	docker, err := b.startDocker(ctx, "/bin/true")
	return b.peer("Docker", func() error { return docker("run", "--rm", "bench", "true") }, err)
}

// runscDo has no network, which is gVisor at its quickest.
func (b *bench) runscDo(ctx context.Context) func() error {
	runsc, err := image.FindProgram("runsc")
	if err != nil {
		err = errors.New("it is not installed; it is in the package runsc")
	}
	return b.peer("gVisor", func() error {
		cmd := exec.CommandContext(ctx, runsc, "--root", b.dir+"/runsc", "--network=none", "do", "true")
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, bytes.TrimSpace(out))
		}
		return nil
	}, err)
}

// startDocker runs a Docker daemon of its own, in namespaces of its own, so that
// the host's daemon, mounts and firewall are left alone. Its image "bench" has those programs.
func (b *bench) startDocker(ctx context.Context, programs ...string) (run func(args ...string) error, err error) {
	dir := b.dir + "/docker"
	dockerd, err := image.FindProgram("dockerd")
	if err != nil {
		return nil, errors.New("dockerd is not installed; it is in the package docker.io")
	}
	config := []byte(`{"runtimes": {"runsc": {"path": "runsc", "runtimeArgs": ["--network=none"]}}}`)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.WriteFile(dir+"/daemon.json", config, 0o600)); err != nil {
		return nil, err
	}
	host := "--host=unix://" + dir + "/sock"
	server := exec.CommandContext(ctx, dockerd, host, "--config-file", dir+"/daemon.json",
		"--data-root", dir+"/data", "--exec-root", dir+"/run", "--pidfile", dir+"/pid")
	server.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS}
	server.Cancel = func() error { return server.Process.Signal(syscall.SIGTERM) }
	if err := server.Start(); err != nil {
		return nil, err
	}
	b.daemons.Go(func() { _ = server.Wait() })
	docker := func(stdin []byte, args ...string) error {
		cmd := exec.CommandContext(ctx, "docker", append([]string{host}, args...)...)
		cmd.Stdin = bytes.NewReader(stdin)
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("docker %s: %w: %s", args[0], err, bytes.TrimSpace(out))
		}
		return nil
	}

	root, err := rootWith(ctx, programs)
	if err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(30 * time.Second); docker(nil, "info") != nil && time.Now().Before(deadline); {
		daemon.Sleep(ctx, 100*time.Millisecond)
	}
	return func(args ...string) error { return docker(nil, args...) }, docker(root, "import", "-", "bench")
}

// rootWith is the smallest image that can run some programs: the host's, with their libraries.
func rootWith(ctx context.Context, programs []string) ([]byte, error) {
	libraries, _ := exec.CommandContext(ctx, "ldd", programs...).Output() // They may be static.
	paths := append(regexp.MustCompile(`/[^\s:]+`).FindAllString(string(libraries), -1), programs...)
	slices.Sort(paths)
	var root bytes.Buffer
	archive := tar.NewWriter(&root)
	for _, path := range slices.Compact(paths) {
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		if err := archive.WriteHeader(&tar.Header{Name: path[1:], Mode: 0o755, Size: int64(len(data))}); err != nil {
			return nil, err
		}
		if _, err := archive.Write(data); err != nil {
			return nil, err
		}
	}
	err := archive.Close()
	return root.Bytes(), err
}
