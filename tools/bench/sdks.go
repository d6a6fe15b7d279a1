package main

import (
	"bufio"
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/testenv"
)

//go:embed sdk.py sdk.mjs
var sdkScripts embed.FS

// caller makes a "command", or an "upload" or "download" of a file, and says how many milliseconds that took.
type caller func(call, file string) (millis float64, err error)

// sdks compares each SDK, as installed from its package, with the Go client.
func (b *bench) sdks(ctx context.Context) error {
	dir := filepath.Join(b.dir, "sdks")
	bin, err := testenv.Bin()
	err = errors.Join(err, os.CopyFS(dir, sdkScripts), testenv.InstallSDKs(ctx, dir), b.stack.FillPool(ctx, 0))
	if err != nil {
		return err
	}
	sb, err := b.create(ctx)
	if err != nil {
		return err
	}
	python := exec.CommandContext(ctx, bin+"/python/bin/python", dir+"/sdk.py", sb.Id)
	node := exec.CommandContext(ctx, "node", dir+"/sdk.mjs", sb.Id)
	inGo := b.goCaller(ctx, sb.Id)
	return errors.Join(b.sdk("Python", python, inGo), b.sdk("TypeScript", node, inGo), b.remove(ctx, sb))
}

func (b *bench) sdk(name string, script *exec.Cmd, inGo caller) (err error) {
	script.Env = []string{"AIRLOCK_URL=" + b.stack.Access.URL, "AIRLOCK_API_KEY=" + b.stack.Access.APIKey}
	script.Stderr = os.Stderr
	input, err1 := script.StdinPipe()
	output, err2 := script.StdoutPipe()
	if err := errors.Join(err1, err2, script.Start()); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, input.Close(), script.Wait()) }()
	answers := bufio.NewReader(output)
	inSDK := func(call, file string) (millis float64, err error) {
		if _, err = fmt.Fprintln(input, call, file); err == nil {
			_, err = fmt.Fscanln(answers, &millis)
		}
		return millis, err
	}
	callers := [2]caller{inSDK, inGo}

	const warmUp = 20
	times, err := inTurn(warmUp+b.scaled(300), func(i int) (float64, error) { return callers[i]("command", "") })
	if err != nil {
		return err
	}
	added := b.report.add("true, in "+name, "ms", times[0][warmUp:]) - b.report.add("true, in Go", "ms", times[1][warmUp:])
	b.report.atMost("command: "+name+" - Go, ms", added, 2)

	// The SDKs stream a command under an idempotency key, where the Go client above waits for one answer.
	calls := [2]string{"command", "streamed command"}
	times, err = inTurn(b.scaled(300), func(i int) (float64, error) { return callers[i](calls[i], "") })
	if err != nil {
		return err
	}
	b.report.add("true, in "+name+" again", "ms", times[0])
	b.report.add("true, in Go, streamed with a key", "ms", times[1])

	// Memory first, while no earlier transfer has grown it.
	file := filepath.Join(b.dir, "sdk-file")
	status := fmt.Sprint("/proc/", script.Process.Pid, "/status")
	before, err1 := os.ReadFile(status)
	err = writeNoise(file, 256)
	_, up := inSDK("upload", file)
	_, down := inSDK("download", file)
	after, err2 := os.ReadFile(status)
	if err := errors.Join(err, err1, err2, up, down, writeNoise(file, 16)); err != nil {
		return err
	}
	b.report.atMost("growth of "+name+" (256 MiB each way), MiB", peakMiB(string(after))-peakMiB(string(before)), 64)

	for _, call := range []string{"upload", "download"} {
		times, err := inTurn(b.scaled(10), func(i int) (float64, error) { return callers[i](call, file) })
		if err != nil {
			return err
		}
		took := b.report.add(call+" of 16 MiB, in "+name, "ms", times[0])
		b.report.atLeast(call+": "+name+"'s rate / Go's", b.report.add(call+" of 16 MiB, in Go", "ms", times[1])/took, 0.8)
	}
	return nil
}

func (b *bench) goCaller(ctx context.Context, sandbox string) caller {
	c := b.stack.Client
	return func(call, path string) (float64, error) {
		start := time.Now()
		if call == "command" {
			err := runTrue(ctx, c, sandbox)
			return millisSince(start), err
		}
		if call == "streamed command" {
			ctx := client.WithIdempotencyKey(ctx, start.String())
			_, err := c.Run(ctx, &airlockv1.StreamExecRequest{SandboxId: sandbox, Argv: []string{"true"}}, client.Streams{})
			return millisSince(start), err
		}
		open := os.Open
		if call == "download" {
			open = os.Create
		}
		file, err := open(path)
		if err != nil {
			return 0, err
		}
		if call == "download" {
			_, err = c.Download(ctx, &airlockv1.ReadFileRequest{SandboxId: sandbox, Path: "/bench"}, file)
		} else {
			_, err = c.Upload(ctx, &airlockv1.WriteFileRequest{SandboxId: sandbox, Path: "/bench"}, file)
		}
		err = errors.Join(err, file.Close())
		return millisSince(start), err
	}
}

func writeNoise(path string, sizeMiB int64) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	_, err = io.CopyN(file, rand.NewChaCha8([32]byte{}), sizeMiB*mib)
	return errors.Join(err, file.Close())
}
