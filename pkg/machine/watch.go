package machine

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
)

// haltPatience is how long an agent may take to disprove a halt.
const haltPatience = 3 * time.Second

const rebooted = "the guest rebooted"

var (
	errEnded       = errors.New("the VM ended")
	errServerEnded = errors.New("the view server, which serves its disk, has died")
)

// awaitExit waits for the end of a VMM that no other replaces.
func (m *Machine) awaitExit() {
	defer close(m.exited)
	for {
		run := m.current.Load()
		ended := m.killed.Done()
		if run.vm != nil {
			ended = run.vm.Process().Done()
		}
		select {
		case <-run.replaced:
		case <-ended:
		}
		if run != m.current.Load() {
			continue
		}
		if run.vm != nil {
			m.exit = run.vm.Process().Wait()
		}
		return
	}
}

// watch waits for the VM's end, and works out why it came.
func (m *Machine) watch() {
	defer close(m.done)
	ended := m.life.Done()
	for {
		run := m.current.Load()
		var serverEnded <-chan struct{}
		if run.server != nil && m.life.Err() == nil {
			serverEnded = run.server.Done()
		}
		select {
		case <-run.replaced:
		case <-serverEnded:
			if run == m.current.Load() {
				m.Fail(errServerEnded)
			}
		case <-ended:
			if ended = nil; m.Fault() != nil {
				m.Kill()
			}
		case <-m.console.halted:
			// A halted guest does not end its VMM, and under Firecracker neither
			// does one that powers off. The words alone prove nothing.
			ctx, cancel := context.WithTimeout(context.Background(), haltPatience)
			err := m.AwaitAgent(ctx)
			cancel()
			if err != nil && !m.agent.closed() {
				m.Kill()
			}
		case <-m.exited:
			m.console.drain()
			m.blameServer(m.exit)
			m.reason = explainEnd(m.console.text(), m.spec.Cgroup.OOMKilled(), m.exit)
			if why := m.Fault(); why != nil {
				m.reason = apierr.Message(why)
			}
			return
		}
	}
}

// blameServer is for a VMM that has met the death of its view server before we have heard of it.
func (m *Machine) blameServer(exit error) {
	if m.server() == nil || exit == nil || strings.Contains(exit.Error(), "SIGKILL") {
		return
	}
	select {
	case <-m.server().Done():
		m.Fail(errServerEnded)
	case <-time.After(250 * time.Millisecond):
	}
}

var lastWords = regexp.MustCompile(`Kernel panic - not syncing: ([ -~]{0,200})|reboot: (Power down|Power off not available|System halted|Restarting system)|sysrq: Resetting`)

func explainEnd(console string, oomKilled bool, exit error) string {
	if oomKilled {
		return "the host killed the VMM for exceeding its memory limit"
	}
	if all := lastWords.FindAllStringSubmatch(console, -1); all != nil {
		switch last := all[len(all)-1]; {
		case strings.HasPrefix(last[0], "Kernel panic"):
			return "the guest's kernel panicked: " + strings.TrimSuffix(last[1], " ]---")
		case last[2] == "Restarting system", last[2] == "":
			return rebooted
		default:
			return "the guest powered off"
		}
	}
	if exit != nil {
		return fmt.Sprintf("the VMM ended (%v)", exit)
	}
	// It is no reboot, since an adopted VMM seems to end in good order even when it is killed.
	return "the VMM ended"
}
