package process

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cgroupRoot  = "/sys/fs/cgroup"
	workloadDir = cgroupRoot + WorkloadGroup
	// WorkloadGroup holds all processes but the agent.
	WorkloadGroup = "/workload"
	// agentThreads are kept back from the kernel's limit.
	agentThreads   = 128
	maxSpareGroups = 8
)

// groups hands out one cgroup per command. They all lie in one whose limits
// leave the agent, outside it, enough memory and threads whatever commands do.
type groups struct {
	threadsEach int

	mu    sync.Mutex
	made  int
	spare []*group
}

func newGroups(memoryBytes int) (*groups, error) {
	text, err := os.ReadFile("/proc/sys/kernel/threads-max")
	if err != nil {
		return nil, err
	}
	threads, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		return nil, err
	}
	const maxPID = 32768 // The kernel's default, which binds in large guests.
	threads = min(threads, maxPID-1024) - agentThreads
	const controllers = "+cpu +memory +pids"
	return &groups{threadsEach: ShareOfThreads(threads)}, errors.Join(
		write(cgroupRoot, "cgroup.subtree_control", controllers),
		os.Mkdir(workloadDir, 0o755),
		write(workloadDir, "cgroup.subtree_control", controllers),
		write(workloadDir, "pids.max", threads),
		write(workloadDir, "memory.max", memoryBytes),
	)
}

// ShareOfThreads is what one command may have of the workload's, so that another can still start.
func ShareOfThreads(all int) int { return all * 7 / 8 }

func write(dir, file string, value any) error {
	return os.WriteFile(dir+"/"+file, fmt.Append(nil, value), 0)
}

// take prefers a used group, since making one costs more than a short command.
func (gs *groups) take() (*group, error) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if n := len(gs.spare); n > 0 {
		g := gs.spare[n-1]
		gs.spare = gs.spare[:n-1]
		return g, nil
	}
	gs.made++
	return gs.make(strconv.Itoa(gs.made))
}

func (gs *groups) make(name string) (*group, error) {
	g := &group{dir: workloadDir + "/" + name}
	err := errors.Join(os.Mkdir(g.dir, 0o755), write(g.dir, "pids.max", gs.threadsEach))
	if err == nil {
		g.fd, err = unix.Open(g.dir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		_ = unix.Rmdir(g.dir)
		return nil, err
	}
	return g, nil
}

// release takes back an empty group. One that a command may have changed, or
// that was killed (some kernels then kill its next member too), is not reused.
func (gs *groups) release(g *group) {
	var st unix.Stat_t
	reusable := !g.killed.Load() && !g.oomKilled() && unix.Fstat(g.fd, &st) == nil && st.Nlink == 2
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if reusable && len(gs.spare) < maxSpareGroups {
		gs.spare = append(gs.spare, g)
		return
	}
	unix.Close(g.fd)
	go func() {
		for _, dir := range slices.Backward(g.tree()) {
			_ = unix.Rmdir(dir)
		}
	}()
}

type group struct {
	dir    string
	fd     int
	killed atomic.Bool
}

// tree lists the group and those that its commands made below it.
func (g *group) tree() (dirs []string) {
	_ = filepath.WalkDir(g.dir, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

// field reads one value from a file of "name value" lines.
func (g *group) field(file, name string) string {
	fd, err := unix.Openat(g.fd, file, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "0"
	}
	defer unix.Close(fd)
	return readField(fd, name)
}

func readField(fd int, name string) string {
	var buf [512]byte
	n, _ := unix.Pread(fd, buf[:], 0)
	for line := range strings.Lines(string(buf[:max(n, 0)])) {
		if value, ok := strings.CutPrefix(line, name+" "); ok {
			return strings.TrimSpace(value)
		}
	}
	return "0"
}

func (g *group) populated() bool { return g.field("cgroup.events", "populated") != "0" }
func (g *group) oomKilled() bool { return g.field("memory.events", "oom_kill") != "0" }
func (g *group) cpuUsed() string { return g.field("cpu.stat", "usage_usec") }

// signal sends sig to every process but one.
func (g *group) signal(sig unix.Signal, except int) {
	if sig == unix.SIGKILL {
		// The kernel does this atomically, so no fork escapes.
		g.killed.Store(true)
		_ = write(g.dir, "cgroup.kill", 1)
		return
	}
	for _, dir := range g.tree() {
		text, _ := os.ReadFile(dir + "/cgroup.procs")
		for field := range strings.FieldsSeq(string(text)) {
			if pid, _ := strconv.Atoi(field); pid > 1 && pid != except {
				_ = unix.Kill(pid, sig)
			}
		}
	}
}

// awaitEmpty waits until the group holds no process. Zero patience has no end.
func (g *group) awaitEmpty(patience time.Duration) {
	events, err := os.OpenFile(g.dir+"/cgroup.events", os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return
	}
	defer events.Close()
	if patience > 0 {
		_ = events.SetReadDeadline(time.Now().Add(patience))
	}
	// Each change of the file wakes the runtime's edge-triggered poller.
	if raw, err := events.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool { return readField(int(fd), "populated") == "0" })
	}
}
