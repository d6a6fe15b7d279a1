package gateway

import (
	"errors"
	"testing"
	"time"

	"google.golang.org/grpc/connectivity"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/mtls"
)

func TestNoRouteLeadsToARemovedWorker(t *testing.T) {
	file, err1 := authority.Generate()
	a, err2 := authority.Parse(file)
	identity, err3 := a.Identity(mtls.Gateway, "one", time.Hour)
	if err := errors.Join(err1, err2, err3); err != nil {
		t.Fatal(err)
	}
	r := newRoutes(nil, identity)
	defer r.close()
	learn := func(worker string) (route, error) {
		return r.learn(sandboxKey{"t", worker}, &fleetv1.LocateResponse{Worker: worker, Address: "127.0.0.1:1"}, nil)
	}
	gone, _ := learn("gone")
	kept, _ := learn("kept")
	r.shun([]string{"gone", "never seen"})
	if _, err := learn("gone"); err == nil || gone.conn.GetState() != connectivity.Shutdown {
		t.Errorf("its connection is %s, and a late answer gave %v", gone.conn.GetState(), err)
	}
	if len(r.known) != 1 || r.known[sandboxKey{"t", "kept"}] != kept {
		t.Errorf("the routes are %v", r.known)
	}
}
