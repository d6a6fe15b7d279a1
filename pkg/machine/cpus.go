package machine

import (
	"context"
	"errors"
	"log/slog"
	"time"
)

// vmmDeadline bounds a call that the host makes of a VMM unasked.
const vmmDeadline = 30 * time.Second

var errEnded = errors.New("the VM ended")

// takeTurn orders all that is asked of the machine's VMM. The caller must call end.
func (m *Machine) takeTurn(ctx context.Context) (end func(), _ error) {
	select {
	case m.turn <- struct{}{}:
		return m.endTurn, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (m *Machine) tryTurn() bool {
	select {
	case m.turn <- struct{}{}:
		return true
	default:
		return false
	}
}

func (m *Machine) endTurn() { <-m.turn }

// Pause stops the guest's CPUs until Resume.
func (m *Machine) Pause(ctx context.Context) error {
	end, err := m.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer end()
	m.resumed.Store(false)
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
	m.resumed.Store(true)
	return nil
}

// setRunning needs the turn.
func (m *Machine) setRunning(ctx context.Context, run bool) error {
	if run {
		if err := m.ensureVMM(ctx); err != nil {
			return err
		}
		// First, since a call that fails may still have had its effect.
		m.running.Store(true)
		m.pagedOut.Store(false)
		return m.VM().Resume(ctx)
	}
	if vm := m.VM(); vm != nil {
		if err := vm.Pause(ctx); err != nil {
			return err
		}
	}
	m.running.Store(false)
	return nil
}

// followThrottle stops or starts the CPUs in the background, if they are not as the owner and the host want them.
func (m *Machine) followThrottle() {
	wanted := func() bool { return m.resumed.Load() && !m.host.throttled() }
	if m.running.Load() == wanted() && !m.unsure.Load() || m.Ended() || !m.tryTurn() {
		return
	}
	go func() {
		ctx, cancel := context.WithTimeout(m.life, vmmDeadline)
		defer cancel()
		run := wanted()
		err := m.setRunning(ctx, run)
		m.unsure.Store(err != nil)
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
