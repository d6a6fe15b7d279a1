package machine

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/view"
	"github.com/airlock/airlock/pkg/vmm"
)

// Machine is one VM and all that it holds on the host.
type Machine struct {
	host *Host
	name string
	spec vmm.Spec
	// baseMemory is the plain file that it was restored from, if it was.
	baseMemory string
	console    *console
	agent      *agentLine
	current    atomic.Pointer[vmmRun]
	// attached is set once it has an agent's line, and is watched.
	attached atomic.Bool

	// turn is held while its VMM is asked for something, or replaced. It guards heldConsole.
	turn chan struct{}
	// wantsToRun is its owner's last word, from Pause or Resume.
	wantsToRun atomic.Bool
	// mayBeRunning is false only if its CPUs are known to be stopped.
	mayBeRunning atomic.Bool
	// retryCPUs is set if the guard has failed to stop or start them.
	retryCPUs atomic.Bool
	// squeezed is the guard's alone. It is set while the VMM has next to no CPU time.
	squeezed bool

	// pagedOut is set from a page-out until the guest next runs.
	pagedOut      atomic.Bool
	pageOutFailed atomic.Pointer[time.Time]
	// heldConsole keeps the console open between two VMMs.
	heldConsole *os.File
	// memoryReads are the first reads of its first VMM, once that has been replaced.
	memoryReads atomic.Pointer[[]int64]
	keys        atomic.Pointer[layer.Keys]

	firstSource layer.Source
	offered     atomic.Pointer[layer.Source]
	stalls      stalls
	// kept is set once it is someone's.
	kept atomic.Bool
	// life ends when the host fails it, destroys it or lets go of it.
	life context.Context
	end  context.CancelCauseFunc

	// trusted is the digest of the roots that the guest was last given.
	trusted atomic.Pointer[string]
	// seeded is set once Configure has given it entropy.
	seeded atomic.Bool

	// killed ends when Kill is called.
	killed     context.Context
	markKilled context.CancelFunc
	// exited is closed, with exit set, when its last VMM has ended. done follows once the reason is known.
	exited, done chan struct{}
	exit         error
	reason       string

	// layering is held while the top of the disk is told from the layers below it, or replaced unpaused.
	layering sync.Mutex

	destroyMu sync.Mutex
	destroyed bool
	userFreed bool
}

// vmmRun is one of the VMMs that a machine has in turn, or the time between two.
type vmmRun struct {
	// vm is nil before the first, and between two.
	vm vmm.VM
	// server is nil for a machine with a plain disk.
	server *view.Server
	// earlierCPU is what those before it have used.
	earlierCPU time.Duration
	// replaced is closed once another is current.
	replaced chan struct{}
}

func (m *Machine) replace(next *vmmRun) {
	next.replaced = make(chan struct{})
	if last := m.current.Swap(next); last != nil {
		close(last.replaced)
	}
}

func (m *Machine) server() *view.Server { return m.current.Load().server }

func (h *Host) newMachine(name string, uid int) *Machine {
	m := &Machine{
		host: h, name: name, turn: make(chan struct{}, 1), exited: make(chan struct{}), done: make(chan struct{}),
		spec: vmm.Spec{Dir: filepath.Join(h.dir, name), UID: uid, Cgroup: h.cgroups.Child(name)},
	}
	m.life, m.end = context.WithCancelCause(context.Background())
	m.killed, m.markKilled = context.WithCancel(context.Background())
	m.replace(new(vmmRun))
	h.mu.Lock()
	defer h.mu.Unlock()
	h.machines[name] = m
	return m
}

// Kill ends the VM and waits for that. A VMM that waits for a view only dies once that is taken away.
func (m *Machine) Kill() {
	m.markKilled()
	vm := m.VM()
	if vm != nil {
		vm.Process().Signal(syscall.SIGKILL)
	}
	_ = m.host.detach(m.name) // Destroy tries again, and reports.
	if vm != nil {
		vm.Kill()
	}
}

// attach takes a nil vm for a guest that is paged out.
func (m *Machine) attach(vm vmm.VM) (err error) {
	m.replace(&vmmRun{vm: vm, server: m.server()})
	if m.agent, err = newAgentLine(m.spec.Net); err != nil {
		m.agent = nil
		return err
	}
	go m.awaitExit()
	go m.watch()
	m.attached.Store(true)
	return nil
}

// VM is the machine's present VM. It is nil between two, after a PageOut.
func (m *Machine) VM() vmm.VM { return m.current.Load().vm }

// Exited is closed when the VM has ended, a moment before Done.
func (m *Machine) Exited() <-chan struct{} { return m.exited }

// Spec says what the machine holds on the host.
func (m *Machine) Spec() vmm.Spec { return m.spec }

// Agent is the connection to the guest's agent. All that it answers is untrusted.
func (m *Machine) Agent() *grpc.ClientConn { return m.agent.conn }

// Foreground gives the machine its fair share of the CPU.
func (m *Machine) Foreground() error { return m.spec.Cgroup.SetBackground(false) }

// Done is closed once the VM has ended. Calls to the agent hang until Destroy.
func (m *Machine) Done() <-chan struct{} { return m.done }

// Ended reports whether Done is closed.
func (m *Machine) Ended() bool {
	select {
	case <-m.done:
		return true
	default:
		return false
	}
}

// Reason says why the VM ended, once Done is closed.
func (m *Machine) Reason() string { return m.reason }

// Rebooted reports whether the VM ended because its guest asked for a reset, once Done is closed.
func (m *Machine) Rebooted() bool { return m.reason == rebooted }

// Console is the end of the guest's console, as valid UTF-8.
func (m *Machine) Console() string {
	if m.console == nil {
		return ""
	}
	return m.console.text()
}

// EgressFiles opens what an egress gateway needs to serve the machine: its two
// sockets, and the table of the names that its guest has looked up.
func (m *Machine) EgressFiles() ([]*os.File, error) {
	names, err := os.OpenFile(filepath.Join(m.spec.Dir, namesFile), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	tcp, dns, err := m.spec.Net.EgressSockets()
	if err != nil {
		names.Close()
		return nil, err
	}
	return []*os.File{tcp, dns, names}, nil
}

// Destroy ends the VM and removes all that it held. It may be called again,
// and then retries what failed.
func (m *Machine) Destroy() error {
	m.destroyMu.Lock()
	defer m.destroyMu.Unlock()
	if m.destroyed {
		return nil
	}
	m.stop()
	if err := m.host.remove(m.name); err != nil {
		return err
	}
	m.freeUser()
	m.destroyed = true
	return nil
}

// freeUser needs m.destroyMu.
func (m *Machine) freeUser() {
	if !m.userFreed {
		m.host.setUserTaken(m.spec.UID, false)
	}
	m.userFreed = true
}

// stop ends the VM, and closes our handles on it.
func (m *Machine) stop() {
	m.Kill()
	// A page-out must not write into the folder while that is removed.
	m.turn <- struct{}{}
	m.releaseConsole()
	m.endTurn()
	if m.spec.Console != nil {
		m.spec.Console.Close()
	}
	if m.agent != nil {
		<-m.done
	}
	if m.console != nil {
		m.console.drain()
	}
	m.Release()
}

// Release closes our handles on the machine, and leaves it running.
func (m *Machine) Release() {
	m.end(nil)
	m.host.mu.Lock()
	delete(m.host.machines, m.name)
	m.host.mu.Unlock()
	if vm := m.VM(); vm != nil {
		vm.Release()
	}
	if m.agent != nil {
		m.agent.conn.Close()
	}
	if m.console != nil {
		m.console.pipe.Close()
	}
	if m.spec.Net != nil {
		m.spec.Net.Close()
	}
}
