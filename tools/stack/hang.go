package stack

import (
	"context"
	"errors"
	"net"
	"os"
	"time"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/egressctl"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/unixsock"
)

// hangPatience is far longer than a busy egress gateway takes to answer. Killing one cuts all its connections.
const hangPatience = 20 * time.Second

// hangCheck gives nil for a service that is not watched for hanging. An egress gateway is,
// since its worker can start nothing without it.
func hangCheck(s service) func(context.Context) bool {
	if s.role != mtls.Egress {
		return nil
	}
	return func(ctx context.Context) bool {
		return errors.Is(askEgress(ctx, s.sockets[0].address), os.ErrDeadlineExceeded)
	}
}

// askEgress has a gateway list its sandboxes, which needs the lock that all its orders do.
func askEgress(ctx context.Context, path string) error {
	conn, err := unixsock.Dial(ctx, path)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := conn.SetDeadline(time.Now().Add(hangPatience)); err != nil {
		return err
	}
	control := conn.(*net.UnixConn)
	if err := egressctl.Send(control, &fleetv1.ControlRequest{Action: fleetv1.ControlRequest_LIST}); err != nil {
		return err
	}
	_, err = egressctl.Receive(control, new(fleetv1.ControlReply), 0)
	return err
}
