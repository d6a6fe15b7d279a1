package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
)

const mib = 1 << 20

// mover moves a number of MiB between here and a sandbox.
type mover func(ctx context.Context, c *client.Client, sandbox string, size int64) error

func upload(ctx context.Context, c *client.Client, sandbox string, size int64) error {
	_, err := c.Upload(ctx, &airlockv1.WriteFileRequest{SandboxId: sandbox, Path: "/bench"}, io.LimitReader(rand.NewChaCha8([32]byte{}), size*mib))
	return err
}

func download(ctx context.Context, c *client.Client, sandbox string, _ int64) error {
	_, err := c.Download(ctx, &airlockv1.ReadFileRequest{SandboxId: sandbox, Path: "/bench"}, io.Discard)
	return err
}

func (b *bench) transfers(ctx context.Context) error {
	return b.withBothWays(ctx, func(sandbox string, ways [2]*client.Client) error {
		// Memory first, while no earlier transfer has grown the services.
		if err := b.growth(ctx, sandbox); err != nil {
			return err
		}
		return errors.Join(b.rates(ctx, "upload", upload, sandbox, ways), b.rates(ctx, "download", download, sandbox, ways))
	})
}

func (b *bench) rates(ctx context.Context, name string, move mover, sandbox string, ways [2]*client.Client) error {
	const size, rounds = 32, 20
	rates, err := inTurn(rounds, func(i int) (float64, error) {
		start := time.Now()
		err := move(ctx, ways[i], sandbox, size)
		return size / time.Since(start).Seconds(), err
	})
	if err != nil {
		return err
	}
	through := b.report.add(name+", through the gateway", "MiB/s", rates[0])
	b.report.atLeast(name+": gateway / direct", through/b.report.add(name+", straight to the agent", "MiB/s", rates[1]), 0.8)
	return nil
}

// growth is how far each service's resident memory peaks above where it began.
func (b *bench) growth(ctx context.Context, sandbox string) error {
	c, before := b.stack.Client, map[string]float64{}
	peak := map[string]func() (float64, error){"agent": func() (float64, error) {
		resp, err := c.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sandbox, Command: "cat /proc/1/status; echo 5 >/proc/1/clear_refs"})
		return peakMiB(resp.GetStdout()), err
	}}
	for _, name := range []string{"gateway", "worker", "scheduler"} {
		peak[name] = func() (float64, error) { return b.peakOf(name) }
	}
	// Reading a peak resets it, so the second reading is the present size.
	for range 2 {
		for name, read := range peak {
			var err error
			if before[name], err = read(); err != nil {
				return err
			}
		}
	}

	if err := errors.Join(upload(ctx, c, sandbox, 1024), download(ctx, c, sandbox, 1024), printWithoutEnd(ctx, c, sandbox)); err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(peak)) {
		after, err := peak[name]()
		if err != nil {
			return err
		}
		b.report.atMost("growth of the "+name+" (1 GiB each way, endless output), MiB", after-before[name], 32)
	}
	return nil
}

// peakOf is a service's most resident memory since the last call, in MiB.
func (b *bench) peakOf(service string) (float64, error) {
	process, err := b.stack.Service(service)
	if err != nil {
		return 0, err
	}
	proc := fmt.Sprint("/proc/", process.PID())
	status, err := os.ReadFile(proc + "/status")
	return peakMiB(string(status)), errors.Join(err, os.WriteFile(proc+"/clear_refs", []byte("5"), 0))
}

func peakMiB(status string) (kib float64) {
	_, rest, _ := strings.Cut(status, "VmHWM:")
	_, _ = fmt.Sscan(rest, &kib)
	return kib / 1024
}

// printWithoutEnd runs yes buffered, streamed, and streamed to a reader that reads nothing.
func printWithoutEnd(ctx context.Context, c *client.Client, sandbox string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	limit := durationpb.New(5 * time.Second)
	streamed := &airlockv1.StreamExecRequest{SandboxId: sandbox, Command: "yes", Timeout: limit}
	_, unread := c.StreamExec(ctx, streamed)
	_, buffered := c.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sandbox, Command: "yes", Timeout: limit})
	_, read := c.Run(ctx, streamed, client.Streams{})
	return errors.Join(unread, buffered, read)
}
