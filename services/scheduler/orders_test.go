package scheduler

import (
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/mtls"
)

func TestAnOrderThatNATSCannotCarryFailsAtOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	api := client.Over(r.dial(r.startScheduler(), mtls.Gateway, "g"))
	r.startWorker("a")
	r.startWorker("b")
	large := &airlockv1.CreateSandboxRequest{Env: map[string]string{"LARGE": strings.Repeat("x", natsPayload)}}
	_, err := api.CreateSandbox(r.call(), large)
	if !apierr.TooLarge.Has(err) || !strings.Contains(err.Error(), "max_payload") {
		t.Errorf("got %v, want TOO_LARGE and the setting's name", err)
	}
	if tries, left := r.count("SELECT count(*) FROM sandboxes"), r.count("SELECT sum(used_sandboxes) FROM workers"); tries != 1 || left != 0 {
		t.Errorf("it was tried %d times and holds room for %d, want 1 and 0", tries, left)
	}
}
