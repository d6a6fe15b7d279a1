package machine

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"time"
)

// haltPatience is how long an agent may take to disprove a halt.
const haltPatience = 3 * time.Second

// watch waits for the VM's end, and works out why it came.
func (m *Machine) watch() {
	defer close(m.done)
	process := m.vm.Process()
	for {
		select {
		case <-m.console.halted:
			// A halted guest does not end its VMM, and under Firecracker neither
			// does one that powers off. The words alone prove nothing.
			ctx, cancel := context.WithTimeout(context.Background(), haltPatience)
			err := m.AwaitAgent(ctx)
			cancel()
			if err != nil && !m.agent.closed() {
				m.vm.Kill()
			}
		case <-process.Done():
			m.console.drain()
			m.reason = explainEnd(m.console.text(), m.spec.Cgroup.OOMKilled(), process.Wait())
			return
		}
	}
}

var lastWords = regexp.MustCompile(`Kernel panic - not syncing: ([ -~]{0,200})|reboot: (Power down|Power off not available|System halted|Restarting system)`)

func explainEnd(console string, oomKilled bool, exit error) string {
	if oomKilled {
		return "the host killed the VMM for exceeding its memory limit"
	}
	if all := lastWords.FindAllStringSubmatch(console, -1); all != nil {
		switch last := all[len(all)-1]; last[2] {
		case "":
			return "the guest's kernel panicked: " + strings.TrimSuffix(last[1], " ]---")
		case "Restarting system":
			return "the guest rebooted, which ends a sandbox"
		default:
			return "the guest powered off"
		}
	}
	if exit != nil {
		return fmt.Sprintf("the VMM ended (%v)", exit)
	}
	return "the guest powered off or reset"
}
