package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/testenv"
)

// volumeNames has the volumes that hold the workspaces.
var volumeNames = map[string]string{"empty": "empty", "4 GiB": "full"}

// volumes measures whether a volume costs what is used of it, from an S3 store that is some way off.
func (b *bench) volumes(ctx context.Context) error {
	return b.withDistantStore(ctx, "volumes", func(stack *testenv.Stack, store *distantStore) error {
		for _, name := range workspaces {
			if err := b.fillVolume(ctx, stack, name); err != nil {
				return err
			}
		}
		if err := b.volumeCreates(ctx, stack); err != nil {
			return err
		}
		return b.volumeReaders(ctx, stack, store)
	})
}

func attach(ctx context.Context, stack *testenv.Stack, workspace string, readOnly bool) (*airlockv1.Sandbox, error) {
	return stack.Client.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{
		Volumes:   []*airlockv1.VolumeMount{{Volume: volumeNames[workspace], Path: "/root/work", ReadOnly: readOnly}},
		IdlePause: durationpb.New(0),
	})
}

// fillVolume makes a workspace's volume, and measures commits of small changes to it.
func (b *bench) fillVolume(ctx context.Context, stack *testenv.Stack, workspace string) error {
	if _, err := stack.Client.CreateVolume(ctx, &airlockv1.CreateVolumeRequest{Name: volumeNames[workspace]}); err != nil {
		return err
	}
	sb, err := attach(ctx, stack, workspace, false)
	if err != nil {
		return err
	}
	if workspace == "empty" {
		return removeFrom(ctx, stack, sb.Id)
	}
	var times, added []float64
	change := strings.ReplaceAll(changeScript, "/root/", "/root/work/")
	for script := fillScript(4096); len(times) <= max(3, b.samples/3); script = change {
		if err := b.shell(ctx, stack.Client, sb.Id, script); err != nil {
			return err
		}
		start := time.Now()
		resp, err := stack.Client.CommitVolumes(ctx, &airlockv1.CommitVolumesRequest{SandboxId: sb.Id})
		if err != nil {
			return err
		}
		times = append(times, millisSince(start))
		added = append(added, float64(resp.Volumes[0].AddedBytes)/mib)
	}
	b.report.add("first commit of 4 GiB", "ms", times[:1])
	b.report.add("commit after a change of 1 MiB", "ms", times[1:])
	b.report.atMost("MiB stored by that commit", b.report.add("stored by that commit", "MiB", added[1:]), 8)
	return removeFrom(ctx, stack, sb.Id)
}

// volumeCreates gives each create a full pool, and a worker that has nothing of any volume.
func (b *bench) volumeCreates(ctx context.Context, stack *testenv.Stack) error {
	times := map[string][]float64{}
	var misses float64
	for range max(3, b.samples/3) {
		for _, name := range workspaces {
			if err := errors.Join(stack.DropCaches(), stack.FillPool(ctx, poolSize)); err != nil {
				return err
			}
			start := time.Now()
			sb, err := attach(ctx, stack, name, true)
			if err != nil {
				return err
			}
			times[name] = append(times[name], millisSince(start))
			if !sb.PoolHit {
				misses++
			}
			if err := removeFrom(ctx, stack, sb.Id); err != nil {
				return err
			}
		}
	}
	b.compare("create with a volume that the worker has not seen", "empty", times, 1.5)
	b.report.atMost("pool misses among those", misses, 0)
	return nil
}

// volumeReaders has twenty read the same file at once, while the worker fetches the rest for them.
func (b *bench) volumeReaders(ctx context.Context, stack *testenv.Stack, store *distantStore) error {
	if err := errors.Join(stack.FillPool(ctx, 0), stack.DropCaches()); err != nil {
		return err
	}
	store.forgetReads()
	readers := make([]*airlockv1.Sandbox, 20)
	err := atOnce(len(readers), func(i int) (err error) {
		if readers[i], err = attach(ctx, stack, "4 GiB", true); err != nil {
			return err
		}
		return b.shell(ctx, stack.Client, readers[i].Id, "cat /root/work/1 >/dev/null")
	})
	if err != nil {
		return err
	}
	if err := awaitWholeVolume(ctx, stack, readers[0]); err != nil {
		return err
	}
	v, err := stack.Client.GetVolume(ctx, &airlockv1.GetVolumeRequest{Id: volumeNames["4 GiB"]})
	if err != nil {
		return err
	}
	size := float64(v.StoredBytes)
	cached := bytesUnder(filepath.Join(machine.StorageDir(stack.MachinesDir()), "chunks"))
	b.report.atMost("fetched for twenty readers, over the volume's size", store.chunkBytesRead()/size, 1.05)
	b.report.atMost("cached for them, over the volume's size", cached/size, 1.05)
	return each(readers, func(sb *airlockv1.Sandbox) error { return removeFrom(ctx, stack, sb.Id) })
}

// awaitWholeVolume waits until a reader's worker has as much as the files take.
func awaitWholeVolume(ctx context.Context, stack *testenv.Stack, reader *airlockv1.Sandbox) error {
	const patience = 10 * time.Minute
	for start := time.Now(); time.Since(start) < patience; time.Sleep(time.Second) {
		usage, err := stack.Client.GetUsage(ctx, &airlockv1.GetUsageRequest{SandboxId: reader.Id})
		if err != nil || usage.DiskBytes >= 4096*mib {
			return err
		}
	}
	return fmt.Errorf("the worker has not fetched the volume after %s", patience)
}
