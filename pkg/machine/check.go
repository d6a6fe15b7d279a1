package machine

import (
	"errors"

	"github.com/airlock/airlock/pkg/cgroup"
	"github.com/airlock/airlock/pkg/view"
	"github.com/airlock/airlock/pkg/vmnet"
)

// CheckHost reports what would keep any machine from starting here.
func CheckHost() error {
	return errors.Join(cgroup.Check(), vmnet.Check(), view.Check())
}
