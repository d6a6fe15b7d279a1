package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

// cold measures starts on a worker that has nothing, from an S3 store that is some way off.
func (b *bench) cold(ctx context.Context) error {
	return b.withDistantStore(ctx, "cold", func(stack *testenv.Stack, _ *distantStore) error {
		if err := b.coldResumes(ctx, stack); err != nil {
			return err
		}
		return b.coldCreates(ctx, stack)
	})
}

// chill suspends all sandboxes, and starts the stack again with nothing on its worker.
func chill(ctx context.Context, stack *testenv.Stack) error {
	if out, err := stack.Command(ctx, "down").CombinedOutput(); err != nil {
		return fmt.Errorf("down: %w: %s", err, out)
	}
	if err := os.RemoveAll(stack.Home + "/worker"); err != nil {
		return err
	}
	unix.Sync()
	return stack.Up()
}

func (b *bench) coldResumes(ctx context.Context, stack *testenv.Stack) error {
	ids, err := b.newWorkspaces(ctx, stack.Client)
	if err != nil {
		return err
	}
	times := map[string][]float64{}
	for range max(3, b.samples/6) {
		for _, name := range workspaces {
			if err := chill(ctx, stack); err != nil {
				return err
			}
			start := time.Now()
			if err := runTrue(ctx, stack.Client, ids[name]); err != nil {
				return err
			}
			times[name] = append(times[name], millisSince(start))
		}
	}
	first := times["4 GiB"][0] / times["empty"][0]
	b.compare("cold resume to the first command", "empty", times, 2)
	b.report.atMost("the first of those, with no reads on record", first, 2)
	for _, id := range ids {
		if err := removeFrom(ctx, stack, id); err != nil {
			return err
		}
	}
	return nil
}

// coldCreates uses Dockerfiles that add 48 MiB or 2 GiB to "base".
func (b *bench) coldCreates(ctx context.Context, stack *testenv.Stack) error {
	scripts := map[string]string{
		"small": "head -c 48M /dev/urandom >/root/work",
		"large": strings.ReplaceAll(fillScript(2048), "\n", ";"),
	}
	for name, script := range scripts {
		dir := filepath.Join(b.dir, "template-"+name)
		if err := os.Mkdir(dir, 0o700); err != nil {
			return err
		}
		if err := os.WriteFile(dir+"/Dockerfile", []byte("FROM base\nRUN "+script+"\n"), 0o600); err != nil {
			return err
		}
		if out, err := stack.Command(ctx, "template", "build", name, "--dockerfile", dir, "--disk", "8G").CombinedOutput(); err != nil {
			return fmt.Errorf("build %s: %w: %s", name, err, out)
		}
	}
	times := map[string][]float64{}
	for range max(3, b.samples/6) {
		for name := range scripts {
			if err := chill(ctx, stack); err != nil {
				return err
			}
			start := time.Now()
			sb, err := stack.Client.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{Template: name})
			if err != nil {
				return err
			}
			if err := runTrue(ctx, stack.Client, sb.Id); err != nil {
				return err
			}
			times[name] = append(times[name], millisSince(start))
			if err := removeFrom(ctx, stack, sb.Id); err != nil {
				return err
			}
		}
	}
	small := b.report.add("first create on a cold worker, 50 MB template", "ms", times["small"])
	large := b.report.add("first create on a cold worker, 2 GiB template", "ms", times["large"])
	b.report.atMost("first create on a cold worker: 2 GiB / 50 MB", large/small, 2)
	return nil
}
