package main

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/vmnet"
)

// withBothWays makes a sandbox on an otherwise idle worker, and two clients of
// it: through the gateway, and straight to its agent from inside its namespace.
func (b *bench) withBothWays(ctx context.Context, measure func(sandbox string, ways [2]*client.Client) error) error {
	if err := b.stack.FillPool(ctx, 0); err != nil {
		return err
	}
	sb, err := b.create(ctx)
	if err != nil {
		return err
	}
	vmm, err := b.stack.VMM(sb.Id)
	if err != nil {
		return err
	}
	ns, err := vmnet.Of(vmm.PID())
	if err != nil {
		return err
	}
	defer ns.Close()
	conn, err := grpc.NewClient("passthrough:///agent", append(limits.DialOptions(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return ns.DialAgent(ctx) }),
	)...)
	if err != nil {
		return err
	}
	defer conn.Close()
	direct := &client.Client{ProcessServiceClient: airlockv1.NewProcessServiceClient(conn), FileServiceClient: airlockv1.NewFileServiceClient(conn)}
	return errors.Join(measure(sb.Id, [2]*client.Client{b.stack.Client, direct}), b.remove(ctx, sb))
}

// commands takes turns between the two ways, so that drift hits both alike.
func (b *bench) commands(ctx context.Context) error {
	const warmUp, rounds = 20, 600
	return b.withBothWays(ctx, func(sandbox string, ways [2]*client.Client) error {
		var times [2][]float64
		for range warmUp + rounds {
			for i, c := range ways {
				start := time.Now()
				if err := runTrue(client.WithIdempotencyKey(ctx, rand.Text()), c, sandbox); err != nil {
					return err
				}
				times[i] = append(times[i], millisSince(start))
			}
		}
		through := b.report.add("true, through the gateway", "ms", times[0][warmUp:])
		direct := b.report.add("true, straight to the agent", "ms", times[1][warmUp:])
		b.report.atMost("command: gateway - direct, ms", through-direct, 1.5)
		return nil
	})
}
