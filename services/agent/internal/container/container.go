// Package container fits the containers that runc starts into the sandbox. The template
// "base" has a script by that name, which calls Prepare before it hands over to the real one.
package container

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/services/agent/internal/process"
	"github.com/airlock/airlock/services/agent/internal/trust"
)

const (
	// PrepareCommand has the agent's program call Prepare.
	PrepareCommand = "prepare-container"
	// ReleaseCommand has it call Release.
	ReleaseCommand = "release-container"
	// ExecCommand has it call PrepareExec.
	ExecCommand = "prepare-exec"

	// trustFolder is below the container's /dev, since a mount point there stays out of its image.
	trustFolder = "/dev/.airlock-trust"
	// group holds all containers, within the limits that protect the agent.
	group   = process.WorkloadGroup + "/containers"
	cgroups = "/sys/fs/cgroup"
	// lentFile, in the bundle, has the roots that the container was given.
	lentFile = "airlock-roots.json"
	// envFile, in the bundle, has the variables that name those roots.
	envFile = "airlock-env.json"
)

// object is a part of a container's configuration. As plain JSON it keeps the fields that we do not know.
type object = map[string]any

// Prepare changes the container in an OCI bundle, before it is created.
func Prepare(bundle string) error {
	bundle, config, err := readConfig(bundle)
	if err != nil {
		return err
	}
	if err := limitGroup(); err == nil {
		moveGroup(config)
	}
	// Without root, as under rootless Docker, the container starts as it is.
	if roots := trust.Installed(); len(roots) > 0 && os.Geteuid() == 0 {
		if err := lendTrust(bundle, config, roots); err != nil {
			return err
		}
	}
	return writeJSON(filepath.Join(bundle, "config.json"), config)
}

// PrepareExec gives a further process of a container, described in a file, the variables that the first one got.
// It reads what `runc state` says of the container from standard input.
func PrepareExec(file string) error {
	var state struct{ Bundle string }
	if err := json.NewDecoder(os.Stdin).Decode(&state); err != nil {
		return fmt.Errorf("read the container's state: %w", err)
	}
	var env map[string]string
	err := readJSON(filepath.Join(state.Bundle, envFile), &env)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	process := object{}
	if err := readJSON(file, &process); err != nil {
		return err
	}
	addEnv(process, env)
	return writeJSON(file, process)
}

// Release takes the roots back, once the container has stopped. A second call does nothing.
func Release(bundle string) error {
	lent := filepath.Join(bundle, lentFile)
	var roots [][]byte
	err := readJSON(lent, &roots)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if err := os.Remove(lent); err != nil {
		return err
	}
	bundle, config, err := readConfig(bundle)
	if err != nil {
		return err
	}
	return inRoot(bundle, config, func() { trust.TakeBack(roots) })
}

func readConfig(relative string) (bundle string, config object, err error) {
	if bundle, err = filepath.Abs(relative); err != nil {
		return "", nil, err
	}
	config = object{}
	err = readJSON(filepath.Join(bundle, "config.json"), &config)
	return bundle, config, err
}

// readJSON keeps numbers as they are written, since a limit may be too large for a float.
func readJSON(path string, value any) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	decoder := json.NewDecoder(f)
	decoder.UseNumber()
	return decoder.Decode(value)
}

func writeJSON(path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}

// part makes the part if there is none.
func part(of object, name string) object {
	found, ok := of[name].(object)
	if !ok {
		found = object{}
		of[name] = found
	}
	return found
}

func add(to object, name string, item any) {
	list, _ := to[name].([]any)
	to[name] = append(list, item)
}

// limitGroup gives all containers together as many threads as one command.
func limitGroup() error {
	if err := os.Mkdir(cgroups+group, 0o755); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	text, err := os.ReadFile(cgroups + process.WorkloadGroup + "/pids.max")
	if err != nil {
		return err
	}
	threads, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return err
	}
	return os.WriteFile(cgroups+group+"/pids.max", fmt.Append(nil, process.ShareOfThreads(threads)), 0)
}

// moveGroup leaves a group that is not an absolute path, which systemd or runc puts below its own.
func moveGroup(config object) {
	linux := part(config, "linux")
	if at, _ := linux["cgroupsPath"].(string); path.IsAbs(at) && !strings.HasPrefix(at, process.WorkloadGroup+"/") {
		linux["cgroupsPath"] = group + at
	}
}

func lendTrust(bundle string, config object, roots [][]byte) error {
	if err := writeJSON(filepath.Join(bundle, lentFile), roots); err != nil {
		return err
	}
	var env map[string]string
	if err := inRoot(bundle, config, func() { env = trust.Lend(roots, trustFolder) }); err != nil {
		return err
	}
	if err := writeJSON(filepath.Join(bundle, envFile), env); err != nil {
		return err
	}
	addEnv(part(config, "process"), env)
	add(config, "mounts", object{
		"destination": trustFolder, "type": "bind", "source": trust.Folder, "options": []string{"bind", "ro"},
	})
	add(part(config, "hooks"), "poststop", object{
		"path": guest.AgentProgram, "args": []string{guest.AgentProgram, ReleaseCommand, bundle},
	})
	return nil
}

// addEnv leaves the variables that the image or the user has set.
func addEnv(process object, env map[string]string) {
	given, _ := process["env"].([]any)
	for _, assignment := range given {
		name, _, _ := strings.Cut(fmt.Sprint(assignment), "=")
		delete(env, name)
	}
	for _, name := range slices.Sorted(maps.Keys(env)) {
		add(process, "env", name+"="+env[name])
	}
}

// inRoot confines this process to a container's files while do runs, so that its image's links lead nowhere else.
func inRoot(bundle string, config object, do func()) error {
	root, _ := part(config, "root")["path"].(string)
	if !filepath.IsAbs(root) {
		root = filepath.Join(bundle, root)
	}
	outside, err := os.Open("/")
	if err != nil {
		return err
	}
	defer outside.Close()
	if err := unix.Chroot(root); err != nil {
		return fmt.Errorf("enter %s: %w", root, err)
	}
	do()
	return errors.Join(outside.Chdir(), unix.Chroot("."))
}
