package scheduler

import (
	"cmp"
	"context"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/record"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/scheduler/internal/db"
)

// maxPlacementTries bounds the workers that one try asks the database about.
const maxPlacementTries = 8

// place records the sandbox on the best worker that has room, in one statement.
func (s *scheduler) place(ctx context.Context, p db.SandboxInsertParams, n need) (row db.Sandbox, err error) {
	ctx, end := telemetry.Phase(ctx, "place")
	defer func() { end(err) }()
	for try := 0; ; try++ {
		if row, err = s.placeOnce(ctx, p, n); !awaitRoom(ctx, err, try) {
			return row, cmp.Or(record.OverQuota(err), err)
		}
	}
}

// roomWaits are the pauses between tries at a fleet that is full.
var roomWaits = []time.Duration{100 * time.Millisecond, 300 * time.Millisecond, 600 * time.Millisecond, time.Second, time.Second}

// awaitRoom reports whether it is worth trying again, once it is.
func awaitRoom(ctx context.Context, err error, try int) bool {
	return apierr.NoCapacity.Has(err) && try < len(roomWaits) && daemon.Sleep(ctx, roomWaits[try])
}

func (s *scheduler) placeOnce(ctx context.Context, p db.SandboxInsertParams, n need) (db.Sandbox, error) {
	candidates, err := s.fleet.awaitCandidates(ctx, n)
	if err != nil {
		return db.Sandbox{}, err
	}
	for _, c := range candidates[:min(len(candidates), maxPlacementTries)] {
		p.Worker, p.Vmm, p.Emulated = c.name, c.vmm, c.emulated
		row, err := s.db.SandboxInsert(ctx, p)
		if err == nil {
			s.fleet.placed(c.name, n)
		}
		if !violates(err, "worker_capacity") {
			return row, err
		}
	}
	return db.Sandbox{}, errNoRoom(n.shape)
}

func errNoRoom(sh shape.Shape) error {
	return apierr.NoCapacity.New(
		"no worker has room for %d vCPUs and %d MiB of memory; suspend or delete a sandbox, ask for a smaller one, or try again later", sh.CPUs, sh.MemoryMiB)
}
