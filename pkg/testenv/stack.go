package testenv

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/cgroup"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/machine"
)

// Stack is a stack of the built programs, with a home and a port of its own.
type Stack struct {
	Home string
	// Env is the environment of its commands.
	Env    []string
	Access home.Access
	Client *client.Client
	// Containers maps the home of each worker in a container to where we see it.
	Containers map[string]string

	bin        string
	supervisor *confine.Process
}

// NewStack describes a stack in dir. Of our own Airlock settings it keeps those
// that say how to boot guests, and none that could lead to another stack.
// It runs today's programs, unless the settings include one from Programs.
func NewStack(dir string, settings ...string) (*Stack, error) {
	bin, err := Bin()
	if err != nil {
		return nil, err
	}
	for _, setting := range settings {
		if other, ok := strings.CutPrefix(setting, programsSetting); ok {
			bin = other
		}
	}
	// Tests reach no other host. They use the Firecracker that set-up has fetched.
	settings = append(settings, "AIRLOCK_HOME="+dir, "AIRLOCK_FIRECRACKER_DOWNLOAD=false")
	if !slices.ContainsFunc(settings, func(s string) bool { return strings.HasPrefix(s, "AIRLOCK_LISTEN=") }) {
		settings = append(settings, "AIRLOCK_LISTEN=127.0.0.1:0")
	}
	kept := []string{"AIRLOCK_CACHE", "AIRLOCK_VMM", "AIRLOCK_FIRECRACKER_DIR", "AIRLOCK_KERNEL", "AIRLOCK_KERNEL_MODULES", "AIRLOCK_KERNEL_ARGS"}
	env := slices.DeleteFunc(os.Environ(), func(pair string) bool {
		name, _, _ := strings.Cut(pair, "=")
		replaced := slices.ContainsFunc(settings, func(s string) bool { return strings.HasPrefix(s, name+"=") })
		return replaced || strings.HasPrefix(name, "SUDO_") || strings.HasPrefix(name, "AWS_") || strings.HasPrefix(name, "OTEL_") || strings.HasPrefix(name, "AIRLOCK_") && !slices.Contains(kept, name)
	})
	return &Stack{Home: dir, Env: append(env, settings...), bin: bin}, nil
}

// Remote describes a stack that runs already, with its logs in dir.
func Remote(dir, url, key string) (*Stack, error) {
	s, err := NewStack(dir, "AIRLOCK_URL="+url, "AIRLOCK_API_KEY="+key, "AIRLOCK_CA_FILE="+os.Getenv("AIRLOCK_CA_FILE"))
	if err != nil {
		return nil, err
	}
	s.Access = home.Access{URL: url, APIKey: key}
	s.Client, err = client.New(url, key)
	return s, err
}

// Command runs the CLI against the stack.
func (s *Stack) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(s.bin, "airlock"), args...)
	cmd.Env = slices.Clone(s.Env)
	return cmd
}

// Up runs `airlock up` until Down, or until this process ends.
func (s *Stack) Up() error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	s.supervisor, err = confine.Start(confine.Command{
		Path: filepath.Join(s.bin, "airlock"), Args: []string{"airlock", "up"}, Env: s.Env,
		Files: []*os.File{nil, w, w}, ParentDeath: syscall.SIGTERM,
	})
	if err = errors.Join(err, w.Close()); err != nil {
		return errors.Join(err, r.Close())
	}
	var said strings.Builder
	for lines := bufio.NewScanner(r); lines.Scan(); {
		if said.WriteString(lines.Text() + "\n"); strings.HasPrefix(lines.Text(), "Airlock is up") {
			go func() {
				_, _ = io.Copy(io.Discard, r)
				r.Close()
			}()
			return s.Connect()
		}
	}
	return errors.Join(fmt.Errorf("airlock up failed:\n%s", &said), r.Close())
}

// Connect reads the running stack's address and key, and makes Client.
func (s *Stack) Connect() (err error) {
	if s.Client != nil {
		s.Client.Close()
	}
	if s.Access, err = home.ReadAccess(s.Home); err == nil {
		s.Client, err = client.New(s.Access.URL, s.Access.APIKey)
	}
	return err
}

// Down runs `airlock down --force`.
func (s *Stack) Down() error {
	if s.Client != nil {
		s.Client.Close()
	}
	if out, err := s.Command(context.Background(), "down", "--force").CombinedOutput(); err != nil {
		return fmt.Errorf("airlock down: %w: %s", err, out)
	}
	return nil
}

// Supervisor is the process that Up started.
func (s *Stack) Supervisor() *confine.Process { return s.supervisor }

// Service finds the present process of a service, or of "postgres".
func (s *Stack) Service(name string) (*confine.Process, error) {
	text, err := os.ReadFile(filepath.Join(s.Home, "run", name+".pid"))
	if err != nil {
		return nil, err
	}
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return nil, err
	}
	return confine.Find(pid)
}

// MachinesDir holds a folder for each of the worker's VMs.
func (s *Stack) MachinesDir() string {
	dir, _ := filepath.EvalSymlinks(s.Home)
	return filepath.Join(dir, "worker", "machines")
}

// Cgroups holds a group for each of the worker's VMs.
func (s *Stack) Cgroups() cgroup.Group {
	group, _ := cgroup.Top(machine.CgroupName(s.MachinesDir())) // The stack would not have started.
	return group
}

// VMM finds the process that runs a sandbox.
func (s *Stack) VMM(sandbox string) (*confine.Process, error) {
	process, err := findVMM(s.MachinesDir(), s.Cgroups(), sandbox)
	for inside, outside := range s.Containers {
		if group, _ := cgroup.Top(machine.CgroupName(inside + "/worker/machines")); err != nil {
			process, err = findVMM(outside+"/worker/machines", group, sandbox)
		}
	}
	return process, err
}

func findVMM(machines string, groups cgroup.Group, sandbox string) (*confine.Process, error) {
	for _, name := range groups.Children() {
		record, _ := os.ReadFile(filepath.Join(machines, name, "machine.json"))
		if !strings.Contains(string(record), `"id":"`+sandbox+`"`) {
			continue
		}
		pids, _ := groups.Child(name).PIDs()
		for _, pid := range pids {
			// KVM's kernel threads have no program.
			if _, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid)); err == nil {
				return confine.Find(pid)
			}
		}
	}
	return nil, fmt.Errorf("no VMM runs sandbox %s", sandbox)
}

// DropCaches leaves the worker nothing of any snapshot.
func (s *Stack) DropCaches() error {
	entries, err := filepath.Glob(filepath.Join(s.Home, "worker/cache/*/[^.]*"))
	for _, entry := range entries {
		// At one stroke, since the worker may be writing there.
		gone := filepath.Join(filepath.Dir(entry), "."+rand.Text())
		if os.Rename(entry, gone) == nil {
			err = errors.Join(err, os.RemoveAll(gone))
		}
	}
	return errors.Join(err, s.awaitSweep())
}

// awaitSweep waits until the worker has removed the layers that nothing keeps, and so their chunks.
func (s *Stack) awaitSweep() error {
	const patience = time.Minute
	unkept := func(pin string) bool {
		var st syscall.Stat_t
		return syscall.Stat(pin, &st) == nil && st.Nlink == 1
	}
	for start := time.Now(); time.Since(start) < patience; time.Sleep(50 * time.Millisecond) {
		pins, err := filepath.Glob(filepath.Join(machine.StorageDir(s.MachinesDir()), "layers/*/pin"))
		if err != nil || !slices.ContainsFunc(pins, unkept) {
			return err
		}
	}
	return fmt.Errorf("the worker has not removed unused layers within %s", patience)
}

// FillPool sets the size of the default pool, and waits until it is reached.
func (s *Stack) FillPool(ctx context.Context, size int32) error {
	return s.FillPoolOf(ctx, "base", size)
}

// FillPoolOf is FillPool for any template.
func (s *Stack) FillPoolOf(ctx context.Context, template string, size int32) error {
	pool, err := s.Client.SetPool(ctx, &airlockv1.SetPoolRequest{Template: template, Size: &size})
	want := size * int32(max(1, len(s.Containers)))
	for err == nil && pool.Ready != want {
		// While a pool shrinks, a problem is one that a worker had with the former size.
		if pool.Problem != "" && pool.Ready < want {
			return errors.New(pool.Problem)
		}
		time.Sleep(50 * time.Millisecond) // The API has no event for this.
		pool, err = s.Client.SetPool(ctx, &airlockv1.SetPoolRequest{Template: template, Size: &size})
	}
	return err
}
