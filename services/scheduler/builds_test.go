package scheduler

import (
	"fmt"
	"sync"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/mtls"
)

func TestATenantsBuildLimitHoldsAcrossSchedulers(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	addresses := []string{r.startScheduler(), r.startScheduler(), r.startScheduler()}
	api := client.Over(r.dial(addresses[0], mtls.Gateway, "g"))
	for i := range addresses {
		source := &airlockv1.CreateBuildRequest_Image_{Image: &airlockv1.CreateBuildRequest_Image{Reference: "registry.test/app"}}
		succeeds(api.CreateBuild(r.call(), &airlockv1.CreateBuildRequest{Name: fmt.Sprint("app", i), Source: source}))(t)
	}
	// Each claim stops just before its commit, so that none has seen another's.
	succeeds(r.record.Exec(t.Context(), `
		CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
		CREATE TRIGGER hold AFTER UPDATE ON builds FOR EACH ROW EXECUTE FUNCTION hold()`))(t)
	unlock := r.lock("SELECT pg_advisory_xact_lock(1)")
	var builders sync.WaitGroup
	for _, address := range addresses {
		builder := fleetv1.NewBuilderServiceClient(r.dial(address, mtls.Builder, "b"))
		ctx := r.call()
		builders.Go(func() {
			if _, err := builder.TakeBuild(ctx, &fleetv1.TakeBuildRequest{}); err != nil {
				t.Error(err)
			}
		})
	}
	r.awaitCount(countWaiting, len(addresses))
	unlock()
	builders.Wait()
	if got, want := r.count("SELECT count(*) FROM builds WHERE state = 'running'"), int(DefaultConfig().BuildsPerTenant); got != want {
		t.Errorf("%d builds run, want %d", got, want)
	}
}
