// Command lab runs tests on real Firecracker where KVM does not work: it boots
// an emulated machine whose CPU has virtualisation, and runs them in there. That
// proves behaviour, not speed.
//
//	lab -firecracker DIR [-older DIR] -bin DIR [-run REGEXP] TEST-BINARY...
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/airlock/airlock/pkg/guestkit"
)

type job struct {
	firecracker, bin string
	older            string
	run              string
	tests            []string
}

func main() {
	var j job
	flag.StringVar(&j.firecracker, "firecracker", "", "folder with the static programs firecracker and jailer")
	flag.StringVar(&j.older, "older", "", "the same for an earlier minor version, to test an upgrade from")
	flag.StringVar(&j.bin, "bin", "bin", "folder with Airlock's programs")
	flag.StringVar(&j.run, "run", "", "run only the tests that match")
	flag.Parse()
	j.tests = flag.Args()
	syscall.Umask(0o022)

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, j)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, j job) error {
	for _, program := range []string{"firecracker", "jailer"} {
		if _, err := os.Stat(filepath.Join(j.firecracker, program)); err != nil || j.firecracker == "" {
			return fmt.Errorf("%s is missing; run `make lab FIRECRACKER_DIR=...` with a folder that holds firecracker and jailer", program)
		}
	}
	if len(j.tests) == 0 {
		return errors.New("no test binary was given")
	}
	config, err := guestkit.FromEnv(os.Stderr)
	if err != nil {
		return err
	}
	// In the cache, so that its images can be linked and not copied.
	if err := os.MkdirAll(config.Cache.Dir, 0o755); err != nil {
		return err
	}
	work, err := os.MkdirTemp(config.Cache.Dir, "lab-run-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)
	host, err := prepareHost(ctx, config.Cache, j, work)
	if err != nil {
		return err
	}
	return host.run(ctx)
}
