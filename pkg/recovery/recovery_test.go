package recovery

import (
	"context"
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/airlock/airlock/pkg/apierr"
)

type buggy struct {
	grpc_health_v1.UnimplementedHealthServer
}

func (buggy) Check(context.Context, *grpc_health_v1.HealthCheckRequest) (*grpc_health_v1.HealthCheckResponse, error) {
	panic("a bug")
}

func (buggy) Watch(*grpc_health_v1.HealthCheckRequest, grpc_health_v1.Health_WatchServer) error {
	panic("a bug")
}

func TestServerOutlivesPanics(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer(ServerOptions()...)
	grpc_health_v1.RegisterHealthServer(server, buggy{})
	go server.Serve(listener) //nolint:errcheck // It ends with the test.
	defer server.Stop()
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()

	client := grpc_health_v1.NewHealthClient(conn)
	if _, err := client.Check(t.Context(), nil); !apierr.Internal.Has(err) {
		t.Errorf("a unary call got %v", err)
	}
	stream, err := client.Watch(t.Context(), nil)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := stream.Recv(); !apierr.Internal.Has(err) {
		t.Errorf("a stream got %v", err)
	}
}
