package simulation

import (
	"context"
	"fmt"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/services/worker"
)

// gateways is how many there are. Each remembers routes, and hears of no other's calls.
const gateways = 2

// write adds to a guest as a gateway would: by the route that it knows, and then by what the worker's refusal says.
// A partition of the bus does not keep it from the worker, which is the harder case.
func (f *fleet) write(ctx context.Context, gateway int, s *sandboxModel) error {
	route := locked(f, func() *fleetv1.LocateResponse { return f.routes[gateway][s.id] })
	err := apierr.StaleRoute.New("no route is known")
	if route != nil {
		err = f.writeAlong(ctx, route, s, false)
	}
	for range 4 {
		confirmed := apierr.Unconfirmed.Has(err)
		switch {
		case apierr.Asleep.Has(err):
			route, err = f.directory.Wake(ctx, &fleetv1.WakeRequest{Tenant: s.tenant, SandboxId: s.id})
		case apierr.StaleRoute.Has(err), confirmed:
			route, err = f.directory.Locate(ctx, &fleetv1.LocateRequest{Tenant: s.tenant, SandboxId: s.id})
		default:
			return err
		}
		if err == nil {
			f.with(func() { f.routes[gateway][s.id] = route })
			err = f.writeAlong(ctx, route, s, confirmed)
		}
	}
	return err
}

func (f *fleet) writeAlong(ctx context.Context, route *fleetv1.LocateResponse, s *sandboxModel, confirmed bool) error {
	p := locked(f, func() *workerProcess { return f.host(route.Worker).process })
	if p == nil {
		return apierr.StaleRoute.New("worker %s is not running", route.Worker)
	}
	admitted, err := p.worker.Admit(ctx, worker.Placement{ID: s.id, Generation: route.Generation}, s.tenant, confirmed)
	if err != nil {
		return err
	}
	defer admitted.End()
	v := admitted.VM().(*vmHandle)
	// A guest that stands still for a capture takes the write afterwards.
	for deadline := time.Now().Add(time.Second); admitted.Term.Err() == nil && time.Now().Before(deadline); {
		written := false
		err := v.control(func() {
			if written = !v.paused; written {
				if v.epoch == 0 {
					f.fail("%s took a call before it was configured", v.vm)
				}
				f.model.act(v.vm)
				text := fmt.Sprint(f.model.next(), " ")
				v.writes += text
				v.volume = v.volume.with(text)
			}
		})
		if written {
			return nil
		}
		if err != nil || !daemon.Sleep(ctx, 20*time.Millisecond) {
			break
		}
	}
	return apierr.Interrupted.New("the guest did not take the write")
}
