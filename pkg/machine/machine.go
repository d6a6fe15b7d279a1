package machine

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"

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
	vm         vmm.VM
	agent      *agentLine

	// server is nil for a machine with a plain disk.
	server      *view.Server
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

	done   chan struct{}
	reason string

	// layering is held while the top of the disk is told from the layers below it, or replaced unpaused.
	layering sync.Mutex

	destroyMu sync.Mutex
	destroyed bool
	userFreed bool
}

func (h *Host) newMachine(name string, uid int) *Machine {
	m := &Machine{
		host: h, name: name, done: make(chan struct{}),
		spec: vmm.Spec{Dir: filepath.Join(h.dir, name), UID: uid, Cgroup: h.cgroups.Child(name)},
	}
	m.life, m.end = context.WithCancelCause(context.Background())
	h.mu.Lock()
	defer h.mu.Unlock()
	h.machines[name] = m
	return m
}

// Kill ends the VM and waits for that. A VMM that waits for a view only dies once that is taken away.
func (m *Machine) Kill() {
	m.vm.Process().Signal(syscall.SIGKILL)
	_ = m.host.detach(m.name) // Destroy tries again, and reports.
	m.vm.Kill()
}

func (m *Machine) attach(vm vmm.VM) (err error) {
	m.vm = vm
	if m.agent, err = newAgentLine(m.spec.Net); err != nil {
		return err
	}
	go m.watch()
	return nil
}

// VM is the machine's VM.
func (m *Machine) VM() vmm.VM { return m.vm }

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
	if m.vm != nil {
		m.Kill()
	}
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
	if m.vm != nil {
		m.vm.Release()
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
