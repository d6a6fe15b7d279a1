package firecracker_test

import (
	"os"
	"testing"

	"github.com/airlock/airlock/pkg/testenv"
	"github.com/airlock/airlock/pkg/vmm/vmmtest"
)

func TestDriver(t *testing.T) {
	vmm := "auto"
	if os.Getenv("AIRLOCK_VMM") == "firecracker" {
		vmm = "firecracker"
	}
	kit := testenv.Kit(t, vmm)
	if kit.Driver.Info().Name != "firecracker" {
		t.Skipf("Firecracker cannot run here, so use `make lab`; this host has %s", kit.Why)
	}
	vmmtest.Run(t, kit)
}
