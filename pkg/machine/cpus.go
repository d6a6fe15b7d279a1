package machine

import (
	"context"
	"log/slog"
	"time"
)

// vmmDeadline bounds a call that the host makes of a VMM unasked.
const vmmDeadline = 30 * time.Second

// Pause stops the guest's CPUs until Resume.
func (m *Machine) Pause(ctx context.Context) error {
	m.wantsToRun.Store(false) // First, so that the guard never starts it again, even if this fails.
	end, err := m.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer end()
	return m.setRunning(ctx, false)
}

// Resume lets the guest run. While the host is throttled, it does so only once that is over.
func (m *Machine) Resume(ctx context.Context) error {
	end, err := m.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer end()
	if err := m.setRunning(ctx, !m.host.throttled()); err != nil {
		return err
	}
	m.wantsToRun.Store(true)
	return nil
}

// setRunning needs the turn.
func (m *Machine) setRunning(ctx context.Context, run bool) error {
	if run {
		if err := m.ensureVMM(ctx); err != nil {
			return err
		}
		// First, since a call that fails may still have had its effect.
		m.mayBeRunning.Store(true)
		m.pagedOut.Store(false)
		return m.VM().Resume(ctx)
	}
	if vm := m.VM(); vm != nil {
		if err := vm.Pause(ctx); err != nil {
			return err
		}
	}
	m.mayBeRunning.Store(false)
	return nil
}

// followThrottle stops or starts the CPUs in the background, if they are not as the owner and the host want them.
func (m *Machine) followThrottle() {
	wanted := func() bool { return m.wantsToRun.Load() && !m.host.throttled() }
	if m.mayBeRunning.Load() == wanted() && !m.retryCPUs.Load() || m.Ended() || !m.tryTurn() {
		return
	}
	go func() {
		ctx, cancel := context.WithTimeout(m.life, vmmDeadline)
		defer cancel()
		run := wanted()
		err := m.setRunning(ctx, run)
		m.retryCPUs.Store(err != nil)
		if err != nil && m.life.Err() == nil {
			slog.Warn("a guest's CPUs did not follow the host's throttle", "machine", m.name, "error", err)
			time.Sleep(time.Second) // Spaces the tries.
		}
		m.endTurn()
		if run && err == nil {
			_ = m.SetClock(ctx) // A guest that does not listen harms only itself.
		}
	}()
}

// squeeze slows the vCPUs of a VMM that is slow to pause, as one is that waits for its disk.
func (m *Machine) squeeze(squeezed bool) {
	const squeezedMilliCPUs = 50
	if m.squeezed == squeezed {
		return
	}
	milliCPUs := m.milliCPUs()
	if squeezed {
		milliCPUs = squeezedMilliCPUs
	}
	if m.spec.Cgroup.SetCPUs(milliCPUs) == nil { // Otherwise the next round tries again.
		m.squeezed = squeezed
	}
}
