package gateway

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/relay"
)

// Anyone may ask for our health, so what that can tie up is small and brief.
const (
	maxHealthCalls = 32
	healthDeadline = 5 * time.Second
)

var healthService = grpc_health_v1.File_grpc_health_v1_health_proto.Services().Get(0)

func (g *gateway) guardHealth(handle func() error) error {
	defer g.healthCalls.Add(-1)
	if g.healthCalls.Add(1) > maxHealthCalls {
		return apierr.LimitReached.New("%d health checks are in progress; try again shortly", maxHealthCalls)
	}
	done := make(chan error, 1)
	go func() {
		var err error
		defer func() { done <- err }()
		defer daemon.Recover(context.Background(), "answer a health check", &err)
		err = handle()
	}()
	select {
	case err := <-done:
		return err
	case <-time.After(healthDeadline): // Returning ends the stream, and so the handler.
		return apierr.DeadlineExceeded.New("the request did not arrive in time")
	}
}

// answerHealth leaves out Watch, as the protocol allows.
func answerHealth(_ context.Context, call *relay.Call) error {
	if call.Method.Name() != "Check" {
		return apierr.WrongMethod.New("of the health service only Check is offered")
	}
	name := call.First.(*grpc_health_v1.HealthCheckRequest).Service
	if name != "" && !strings.HasPrefix(name, "airlock.v1.") {
		return status.Error(codes.NotFound, "unknown service")
	}
	return call.Reply(&grpc_health_v1.HealthCheckResponse{Status: grpc_health_v1.HealthCheckResponse_SERVING})
}
