package machine

import (
	"errors"

	"github.com/airlock/airlock/pkg/cgroup"
	"github.com/airlock/airlock/pkg/vmnet"
)

// CheckHost reports what would keep any machine from starting here.
func CheckHost() error {
	_, cgroupErr := cgroup.Version()
	return errors.Join(cgroupErr, vmnet.Check())
}
