package simulation

import (
	"fmt"
	"strings"
)

// model is what users have been promised. Fake VMs report to it at every change, so
// it also sees what lasts only a moment. It is guarded by fleet.mu.
type model struct {
	fleet     *fleet
	sandboxes map[string]*sandboxModel
	// created lists the sandboxes that users know of, and have not begun to delete.
	created []*sandboxModel
	// snapshots has the writes of each snapshot that users know of, and have not begun to delete.
	snapshots map[string]string
	// committed is the longest that the volume's last commit has been seen to be.
	committed string
	// counter makes each write, rule and idempotency key differ from all others.
	counter int
}

// outlivedVMs is what the tally calls the case that the lease is for.
const outlivedVMs = "VMs replaced while they still ran"

type sandboxModel struct {
	id, tenant string
	// active is the last of its VMs that could act. That one has all acknowledged writes.
	active *vm
	// promised is set once its create was answered, and doomed once a user has asked for its end.
	promised, doomed bool
	// crashed is set once a fault has ended one of its VMs.
	crashed bool
	// restarted is set once it has been asked to boot again, which a fault can keep it from.
	restarted bool
	// checkpointed is set once a user has asked for checkpoints.
	checkpointed bool
	// writer is set if it writes the volume, and discarded once a user has asked for its end with no commit.
	writer, discarded bool
	// captured has the writes that a recovery may take it back to.
	captured map[string]bool
	// rollbackTargets counts, by their snapshots' writes, the rollbacks that were not refused.
	rollbackTargets map[string]int
	// rule is the number of the last rule that was acknowledged, and changingRule is set during a change.
	rule         int
	changingRule bool
}

func (m *model) of(id string) *sandboxModel {
	if m.sandboxes[id] == nil {
		m.sandboxes[id] = &sandboxModel{id: id, captured: map[string]bool{}, rollbackTargets: map[string]int{}}
	}
	return m.sandboxes[id]
}

func (m *model) next() int {
	m.counter++
	return m.counter
}

func ruleFor(number int) string { return fmt.Sprintf("rule-%d.test", number) }

// ruleNumber is zero for a sandbox whose rules were never changed.
func ruleNumber(allow []string) (number int) {
	_, _ = fmt.Sscanf(strings.Join(allow, ""), "rule-%d.test", &number)
	return number
}

// observe looks at a VM that may have become able to reach the world.
func (m *model) observe(v *vm) {
	if v.owner == nil || v.paused || v.life.Err() != nil {
		return
	}
	policy := v.host.egress.letsOut(v)
	if policy == nil {
		return
	}
	m.act(v)
	s := m.of(v.ID)
	if got := ruleNumber(policy.Rules.GetAllow()); got < s.rule && !s.doomed {
		m.fleet.fail("old rules: %s runs under rule %d, and rule %d was acknowledged", v, got, s.rule)
	}
}

// act notes that a VM reaches the world or takes a write, which only the newest of a sandbox may.
func (m *model) act(v *vm) {
	s := m.of(v.ID)
	before := s.active
	if before == v {
		return
	}
	s.active = v
	s.captured[v.startedWith] = true
	m.fleet.note("%s acts", v)
	if before == nil {
		return
	}
	if before.life.Err() == nil && !before.paused {
		m.fleet.tally[outlivedVMs]++
	}
	switch {
	// A create that a reboot cut short may be started again, while no one has heard of it.
	case before.Generation > v.Generation, before.Generation == v.Generation && s.promised:
		m.fleet.fail("two copies: %s acts after %s", v, before)
	case before.life.Err() == nil && !before.paused && before.host.egress.letsOut(before) != nil:
		m.fleet.fail("two copies: %s acts while %s still can", v, before)
	case v.startedWith == before.writes:
	case v.epoch > before.epoch && s.rollbackTargets[v.startedWith] > 0:
	case v.epoch > before.epoch && s.checkpointed && before.endangered && s.captured[v.startedWith]:
	default:
		m.fleet.fail("lost writes: %s starts with %q, and %s had %q", v, v.startedWith, before, before.writes)
	}
}
