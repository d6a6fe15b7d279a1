package mtls

import (
	"net"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func issuer(t *testing.T) func(Role) *Identity {
	authority, err := NewAuthority()
	if err != nil {
		t.Fatal(err)
	}
	return func(role Role) *Identity {
		file, _ := authority.Issue(role, "")
		id, err := Parse(file)
		if err != nil {
			t.Fatal(err)
		}
		return id
	}
}

func TestOnlyTheNamedRolesConnect(t *testing.T) {
	ours, theirs := issuer(t), issuer(t)
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := ours(Worker).NewServer([]Role{Gateway})
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	stranger := theirs(Gateway)
	stranger.roots = ours(Gateway).roots
	for name, c := range map[string]struct {
		caller *Identity
		expect Role
		ok     bool
	}{
		"a gateway":                    {ours(Gateway), Worker, true},
		"another worker":               {ours(Worker), Worker, false},
		"another stack's gateway":      {stranger, Worker, false},
		"one that wants the scheduler": {ours(Gateway), Scheduler, false},
	} {
		conn, err := c.caller.Dial(listener.Addr().String(), c.expect)
		if err != nil {
			t.Fatal(err)
		}
		if _, err = grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}); (err == nil) != c.ok {
			t.Errorf("%s: got %v", name, err)
		}
		conn.Close()
	}
}
