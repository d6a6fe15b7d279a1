package stack

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/settings"
	"github.com/airlock/airlock/services/worker"
)

// Down suspends the stack's sandboxes and stops it, even if its supervisor has
// died. With force it ends their VMs instead.
func Down(ctx context.Context, force bool) error {
	dir, err := settings.Home()
	if err != nil {
		return err
	}
	running, err := askSupervisor(ctx, dir, map[bool]string{false: askDown, true: askForce}[force])
	if !running {
		// A supervisor that leaves no VM removes its socket last.
		if _, err := os.Lstat(home.ControlSocket(dir)); errors.Is(err, os.ErrNotExist) {
			fmt.Fprintln(os.Stderr, "Airlock is not running in", dir)
			return nil
		}
		if err := becomeRoot(); err != nil {
			return err
		}
		err = downAfterCrash(ctx, dir, force)
	}
	if err == nil {
		fmt.Fprintln(os.Stderr, "Airlock is down")
	}
	return err
}

// downAfterCrash needs the stack once more, if there are sandboxes to suspend.
func downAfterCrash(ctx context.Context, dir string, force bool) error {
	lock, err := lockHome(dir)
	if err != nil {
		return err
	}
	left, err := clearWorkers(ctx, dir, force)
	if left == 0 && err == nil {
		err = os.Remove(home.ControlSocket(dir))
	}
	if lock.Close(); left == 0 || err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr, "Starting the stack again, to suspend the sandboxes that it left")
	if err := recallSettings(dir); err != nil {
		return errors.Join(err, errLeft(left))
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	return supervise(ctx, dir, stop)
}

func errLeft(sandboxes int) error {
	return fmt.Errorf("%d sandboxes were not suspended, and their VMs are left as they are; "+
		"`airlock up` adopts them, `airlock down` tries again, and `airlock down --force` ends them", sandboxes)
}

// clearWorkers ends the VMs of a stopped stack, and counts those that it had to leave.
func clearWorkers(ctx context.Context, dir string, force bool) (left int, err error) {
	homes := []string{dir}
	others, _ := os.ReadDir(filepath.Join(dir, otherWorkers))
	for _, other := range others {
		homes = append(homes, filepath.Join(dir, otherWorkers, other.Name()))
	}
	for _, one := range homes {
		n, failed := worker.Clear(ctx, worker.Dir(one), force)
		left, err = left+n, errors.Join(err, failed)
	}
	return left, err
}

// suspendAll stops the gateway first, so that no call wakes a sandbox again.
func (p *plan) suspendAll(ctx context.Context) error {
	p.stopSince(p.beforeGateway)
	conn, err := p.dial(p.scheduler, mtls.Scheduler)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := fleetv1.NewDirectoryServiceClient(conn).Vacate(ctx, &fleetv1.VacateRequest{Workers: workerNames()}); err != nil {
		return errors.New(apierr.Message(err))
	}
	return nil
}

// lastSettings lets `airlock down` use the database and store that `airlock up` was given.
type lastSettings struct {
	Format int               `json:"format"`
	Env    map[string]string `json:"env"`
}

func settingsFile(dir string) string { return filepath.Join(dir, "settings.json") }

func isSetting(name string) bool {
	starts := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
	return slices.ContainsFunc([]string{"AIRLOCK_", "AWS_", "OTEL_", "SSL_CERT_"}, starts) || isStoreProxySetting(name)
}

func noteSettings(dir string) error {
	last := lastSettings{Format: 1, Env: map[string]string{}}
	for _, pair := range os.Environ() {
		if name, value, _ := strings.Cut(pair, "="); isSetting(name) && value != "" {
			if slices.Contains(pathSettings, name) {
				value, _ = filepath.Abs(value)
			}
			last.Env[name] = value
		}
	}
	return atomicfile.WriteJSON(settingsFile(dir), last, 0o600)
}

func recallSettings(dir string) error {
	var last lastSettings
	err := atomicfile.ReadJSON(settingsFile(dir), 1, &last)
	for _, pair := range os.Environ() {
		if name, _, _ := strings.Cut(pair, "="); isSetting(name) {
			err = errors.Join(err, os.Unsetenv(name))
		}
	}
	for name, value := range last.Env {
		err = errors.Join(err, os.Setenv(name, value))
	}
	return errors.Join(err, os.Setenv("AIRLOCK_HOME", dir))
}
