package machine

import "context"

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
