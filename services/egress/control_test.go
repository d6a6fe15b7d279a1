package egress

import (
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
)

func TestALatePolicyDoesNotReplaceANewerOne(t *testing.T) {
	s := &sandbox{uses: map[*use]bool{}}
	g := &gateway{sandboxes: map[string]*sandbox{"box": s}}
	for _, p := range []*fleetv1.Policy{{Version: 2},
		{Version: 1, Rules: &airlockv1.EgressPolicy{Allow: []string{"old.test"}}}} {
		req := &fleetv1.ControlRequest{Action: fleetv1.ControlRequest_SET_POLICY, SandboxId: "box", Policy: p}
		if err := g.act(req, nil, new(fleetv1.ControlReply)); err != nil {
			t.Fatal(err)
		}
	}
	if allow, _ := s.policy.Load().Rules(); len(allow) > 0 {
		t.Errorf("it allows %v, want nothing", allow)
	}
}
