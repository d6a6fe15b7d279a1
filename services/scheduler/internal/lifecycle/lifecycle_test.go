package lifecycle

import "testing"

// TestEveryReachableState walks all sequences of events from a create.
func TestEveryReachableState(t *testing.T) {
	type place struct{ state, prior State }
	seen, queue := map[place]bool{}, []place{{Creating, Deleted}}
	states := map[State]bool{}
	for ; len(queue) > 0; queue = queue[1:] {
		at := queue[0]
		if seen[at] {
			continue
		}
		seen[at], states[at.state] = true, true
		can := map[Event]State{}
		for event := range table {
			if next, prior, ok := Next(at.state, at.prior, event); ok {
				can[event], queue = next, append(queue, place{next, prior})
			}
		}
		fail := func(what string) { t.Errorf("%s (from %s) %s: %v", at.state, at.prior, what, can) }
		if Busy(at.state) && (can[Finish] == "" || Busy(can[Finish]) || Busy(can[GiveUp])) {
			fail("does not come to rest")
		}
		if Busy(at.state) && can[Pause]+can[Suspend]+can[Resume]+can[RollBack]+can[Restart] != "" {
			fail("can begin a second change")
		}
		if Gone(at.state) == (can[Delete] != "") || at.state == Deleted && len(can) > 0 {
			fail("is wrong about deleting")
		}
		// The database would refuse that on a full worker.
		if !Placed(at.state) && Placed(can[Delete]) && can[Delete] != "" || at.state == RollingBack && Placed(can[GiveUp]) {
			fail("takes room that it may not have")
		}
		if (at.state == Suspending || at.state == Pausing || at.state == Resuming || at.state == Restarting) && can[GiveUp] != at.prior {
			fail("is not left as it was")
		}
	}
	if len(states) != 13 {
		t.Errorf("only %v can be reached", states)
	}
}
