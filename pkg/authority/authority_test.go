package authority

import (
	"errors"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/natsserver"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func fresh() *Authority { return must(Parse(must(Generate()))) }

func TestOnlyTheNamedRolesConnect(t *testing.T) {
	a := fresh()
	ours := func(role mtls.Role) *mtls.Identity { return must(a.Identity(role, "one", time.Hour)) }
	serve := func(callers mtls.Callers) string {
		listener := must(net.Listen("tcp", "127.0.0.1:0"))
		server := ours(mtls.Worker).NewServer(callers)
		grpc_health_v1.RegisterHealthServer(server, health.NewServer())
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(server.Stop)
		return listener.Addr().String()
	}
	plain := serve(nil)
	reserved := serve(mtls.Callers{"grpc.health.v1.Health": {mtls.Egress}, "another": {mtls.Broker}})
	// It trusts our root, and is not certified by it.
	stranger := must(mtls.Parse(slices.Concat(must(fresh().Issue(mtls.Gateway, "one", time.Hour)), a.RootPEM())))
	for name, c := range map[string]struct {
		conn *grpc.ClientConn
		ok   bool
	}{
		"a gateway":                       {must(ours(mtls.Gateway).DialWorker(plain, "one")), true},
		"one that wants another worker":   {must(ours(mtls.Gateway).DialWorker(plain, "two")), false},
		"one that wants the scheduler":    {must(ours(mtls.Gateway).Dial(plain, mtls.Scheduler)), false},
		"one whose identity has expired":  {must(must(a.Identity(mtls.Gateway, "one", -time.Minute)).Dial(plain, mtls.Worker)), false},
		"another worker":                  {must(ours(mtls.Worker).Dial(plain, mtls.Worker)), false},
		"another fleet's gateway":         {must(stranger.Dial(plain, mtls.Worker)), false},
		"the role that a service is for":  {must(ours(mtls.Egress).Dial(reserved, mtls.Worker)), true},
		"a role that another service has": {must(ours(mtls.Broker).Dial(reserved, mtls.Worker)), false},
		"a gateway, at such a service":    {must(ours(mtls.Gateway).Dial(reserved, mtls.Worker)), false},
	} {
		if _, err := grpc_health_v1.NewHealthClient(c.conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}); (err == nil) != c.ok {
			t.Errorf("%s: got %v", name, err)
		}
		c.conn.Close()
	}
}

func TestAWorkerHasOnlyItsOwnSubjects(t *testing.T) {
	a := fresh()
	server := must(natsserver.Start(must(a.NATSConfig()), natsserver.AnyPort))
	defer server.Shutdown()
	connect := func(id *mtls.Identity) (*nats.Conn, error) {
		return nats.Connect(server.ClientURL(), nats.UserJWTAndSeed(id.NATS()), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	}
	if _, err := nats.Connect(server.ClientURL()); err == nil {
		t.Error("a caller without credentials got in")
	}
	if _, err := connect(must(fresh().Identity(mtls.Worker, "a", time.Hour))); err == nil {
		t.Error("another fleet's worker got in")
	}
	worker := must(a.Identity(mtls.Worker, "a", time.Hour))
	for use, allowed := range map[string]bool{
		"pub airlock.beat.a": true, "pub airlock.report.a": true, "sub airlock.order.a": true, "sub airlock.rollcall": true, "sub airlock.inbox.worker.a.1": true,
		"pub airlock.beat.b": false, "pub airlock.report.b": false, "pub airlock.order.a": false, "pub airlock.order.b": false, "pub airlock.rollcall": false,
		"pub airlock.inbox.worker.b.1": false, "pub airlock.inbox.scheduler.x.1": false,
		"sub airlock.order.b": false, "sub airlock.order.*": false, "sub >": false, "sub airlock.beat.b": false, "sub airlock.inbox.worker.b.>": false,
	} {
		conn := must(connect(worker))
		var err error
		if verb, subject, _ := strings.Cut(use, " "); verb == "pub" {
			err = conn.Publish(subject, nil)
		} else {
			_, err = conn.SubscribeSync(subject)
		}
		if err = errors.Join(err, conn.Flush(), conn.LastError()); (err == nil) != allowed {
			t.Errorf("%s: got %v", use, err)
		}
		conn.Close()
	}
}

func TestATokenOnlyServesToJoin(t *testing.T) {
	a := fresh()
	token := must(a.Token(mtls.Worker, "a", time.Hour))
	id := must(mtls.ParseToken(" " + token[:100] + "\r\n" + token[100:] + "\n"))
	if jwt, _ := id.NATS(); id.Name() != "a" || id.Role() != mtls.Worker || jwt != "" {
		t.Errorf("got %s %s, with %q for NATS", id.Role(), id.Name(), jwt)
	}
	for words, token := range map[string]string{
		"expired": must(a.Token(mtls.Worker, "a", -time.Second)), "cut short": token[:len(token)/8*4+1], "not a join token": "airlock_0123",
	} {
		if _, err := mtls.ParseToken(token); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want %q", err, words)
		}
	}
}

func FuzzCredentials(f *testing.F) {
	f.Add(must(Generate()))
	f.Add(must(fresh().Issue(mtls.Worker, "a", time.Hour)))
	f.Fuzz(func(t *testing.T, file []byte) {
		if a, err := Parse(file); err == nil && len(a.RootPEM()) == 0 {
			t.Error("an authority without a root")
		}
		if id, err := mtls.ParseToken(mtls.Token(file)); err == nil && (id.Role().Hostname() == "" || !id.Root().IsCA) {
			t.Error("an identity without a root")
		}
	})
}

func TestSealedDataOpensForOneAuthorityAndPurpose(t *testing.T) {
	a := fresh()
	sealed := a.Seal("one", []byte("password"))
	if data, ok := a.Unseal("one", sealed); !ok || string(data) != "password" || strings.Contains(string(sealed), "password") {
		t.Fatalf("%q opened as %q", sealed, data)
	}
	_, forAnother := a.Unseal("two", sealed)
	_, byAnother := fresh().Unseal("one", sealed)
	if _, cut := a.Unseal("one", sealed[:5]); forAnother || byAnother || cut {
		t.Errorf("it opened for another purpose: %v; for another authority: %v; when cut: %v", forAnother, byAnother, cut)
	}
}
