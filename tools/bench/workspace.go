package main

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
)

// workspaces are the two sandboxes that each figure compares.
var workspaces = []string{"empty", "4 GiB"}

// twin has an empty disk, and as much dirty memory as the writing of the files has left in the full one.
const twin = "empty with as much dirty memory"

var withTwin = append([]string{twin}, workspaces...)

func (b *bench) shell(ctx context.Context, c *client.Client, sandbox, script string) error {
	resp, err := c.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sandbox, Command: script, Timeout: durationpb.New(time.Hour)})
	if err == nil && resp.ExitCode != 0 {
		return fmt.Errorf("%s exited with %d: %s", script, resp.ExitCode, resp.Stderr)
	}
	return err
}

// fillScript writes files of 64 MiB. Each starts at another offset, so that no two have a page in common.
func fillScript(mebibytes int) string {
	return fmt.Sprintf(`head -c 64M /dev/urandom >/dev/shm/seed; mkdir -p /root/work
		for i in $(seq %d); do (head -c $i /dev/urandom; cat /dev/shm/seed) >/root/work/$i; done
		rm /dev/shm/seed; sync`, mebibytes/64)
}

const changeScript = "head -c 1M /dev/urandom >/root/change; sync"

func newWorkspace(ctx context.Context, c *client.Client) (string, error) {
	sb, err := c.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{DiskMib: new(int32(8192)), IdlePause: durationpb.New(0)})
	return sb.GetId(), err
}

// newWorkspaces gives the ids of the two, by name.
func (b *bench) newWorkspaces(ctx context.Context, c *client.Client) (ids map[string]string, err error) {
	ids = map[string]string{}
	for _, name := range workspaces {
		if ids[name], err = newWorkspace(ctx, c); err != nil {
			return nil, err
		}
	}
	return ids, b.shell(ctx, c, ids["4 GiB"], fillScript(4096))
}

// compare sets the median of a series for the full workspace against that for another.
func (b *bench) compare(what, other string, samples map[string][]float64, bound float64) {
	medians := map[string]float64{}
	for _, name := range slices.Sorted(maps.Keys(samples)) {
		medians[name] = b.report.add(what+", "+name, "ms", samples[name])
	}
	b.report.atMost(what+": 4 GiB / "+other, medians["4 GiB"]/medians[other], bound)
}

// workspace measures whether state costs what changed, or what is stored.
func (b *bench) workspace(ctx context.Context) error {
	if err := b.stack.FillPool(ctx, 0); err != nil {
		return err
	}
	ids, err := b.firstSnapshots(ctx)
	if err != nil {
		return err
	}
	measures := []func(context.Context, map[string]string) error{b.laterStandstills, b.smallChanges, b.forksOfTen}
	for _, measure := range measures {
		if err := measure(ctx, ids); err != nil {
			return err
		}
	}
	return b.removeAll(ctx, ids)
}

func (b *bench) removeAll(ctx context.Context, ids map[string]string) error {
	for _, id := range ids {
		if err := b.remove(ctx, &airlockv1.Sandbox{Id: id}); err != nil {
			return err
		}
	}
	return nil
}

// newTwin fills the guest's page cache by reading, which leaves its disk empty.
func (b *bench) newTwin(ctx context.Context) (string, error) {
	id, err := newWorkspace(ctx, b.stack.Client)
	if err != nil {
		return "", err
	}
	const script = `python3 -c 'import os; x = os.urandom(1 << 20) * 256'; tar -c /usr 2>/dev/null | wc -c`
	return id, b.shell(ctx, b.stack.Client, id, script)
}

// firstSnapshots needs new sandboxes for each round, and gives the ids of the last.
func (b *bench) firstSnapshots(ctx context.Context) (ids map[string]string, err error) {
	names := []string{twin, "4 GiB"}
	waits, times, dirty := map[string][]float64{}, map[string][]float64{}, map[string][]float64{}
	for range max(1, b.samples/10) {
		if err := b.removeAll(ctx, ids); err != nil {
			return nil, err
		}
		if ids, err = b.newWorkspaces(ctx, b.stack.Client); err != nil {
			return nil, err
		}
		if ids[twin], err = b.newTwin(ctx); err != nil {
			return nil, err
		}
		for _, name := range names {
			usage, err := b.stack.Client.GetUsage(ctx, &airlockv1.GetUsageRequest{SandboxId: ids[name]})
			if err != nil {
				return nil, err
			}
			unix.Sync()
			start := time.Now()
			wait, err := b.longestWait(ctx, ids[name])
			if err != nil {
				return nil, err
			}
			times[name] = append(times[name], millisSince(start))
			waits[name] = append(waits[name], wait)
			dirty[name] = append(dirty[name], float64(usage.MemoryBytes)/mib)
		}
	}
	for _, name := range names {
		b.report.add("first snapshot, "+name, "ms", times[name])
		b.report.add("its dirty memory, "+name, "MiB", dirty[name])
	}
	b.compare("standstill in the first snapshot", twin, waits, 1.5)
	return ids, nil
}

// laterStandstills begins with a round that is not counted, since the empty one has had no snapshot yet.
func (b *bench) laterStandstills(ctx context.Context, ids map[string]string) error {
	waits := map[string][]float64{}
	for round := range max(3, b.samples/3) + 1 {
		for _, name := range withTwin {
			if err := b.shell(ctx, b.stack.Client, ids[name], changeScript); err != nil {
				return err
			}
			unix.Sync()
			wait, err := b.longestWait(ctx, ids[name])
			if err != nil {
				return err
			}
			if round > 0 {
				waits[name] = append(waits[name], wait)
			}
		}
	}
	b.compare("standstill in a later snapshot", twin, waits, 1.5)
	return nil
}

// smallChanges times snapshots and suspends. The first round only settles what came before.
func (b *bench) smallChanges(ctx context.Context, ids map[string]string) error {
	c := b.stack.Client
	for _, what := range []string{"snapshot", "suspend"} {
		times, stored := map[string][]float64{}, map[string][]float64{}
		for round := range max(3, b.samples/3) + 1 {
			for _, name := range withTwin {
				if err := b.shell(ctx, c, ids[name], changeScript); err != nil {
					return err
				}
				before := bytesUnder(b.stack.Home + "/objects")
				unix.Sync()
				start := time.Now()
				var err error
				if what == "snapshot" {
					_, err = c.CreateSnapshot(ctx, &airlockv1.CreateSnapshotRequest{SandboxId: ids[name]})
				} else {
					_, err = c.SuspendSandbox(ctx, &airlockv1.SuspendSandboxRequest{Id: ids[name]})
				}
				if err != nil {
					return err
				}
				if round > 0 {
					times[name] = append(times[name], millisSince(start))
					stored[name] = append(stored[name], (bytesUnder(b.stack.Home+"/objects")-before)/mib)
				}
			}
		}
		b.compare(what+" after a change of 1 MiB", "empty", times, 1.5)
		b.report.add("stored by that "+what+", empty", "MiB", stored["empty"])
		full := b.report.add("stored by that "+what+", 4 GiB", "MiB", stored["4 GiB"])
		b.report.atMost("stored by that "+what+", MiB", full, 8)
	}
	return nil
}

func (b *bench) forksOfTen(ctx context.Context, ids map[string]string) error {
	const count = 10
	c := b.stack.Client
	times, taken := map[string][]float64{}, map[string][]float64{}
	for range max(3, b.samples/6) {
		for _, name := range workspaces {
			if err := b.shell(ctx, c, ids[name], changeScript); err != nil {
				return err
			}
			before := bytesUnder(b.stack.Home + "/worker")
			unix.Sync()
			start := time.Now()
			resp, err := c.ForkSandbox(ctx, &airlockv1.ForkSandboxRequest{Id: ids[name], Count: new(int32(count))})
			if err != nil {
				return err
			}
			var children []*airlockv1.Sandbox
			for _, child := range resp.Children {
				if child.GetProblem() != nil {
					return apierr.FromProblem(child.GetProblem())
				}
				children = append(children, child.GetSandbox())
			}
			if err := atOnce(count, func(i int) error { return runTrue(ctx, c, children[i].Id) }); err != nil {
				return err
			}
			times[name] = append(times[name], millisSince(start))
			taken[name] = append(taken[name], (bytesUnder(b.stack.Home+"/worker")-before)/mib/count)
			if err := each(children, func(sb *airlockv1.Sandbox) error { return b.remove(ctx, sb) }); err != nil {
				return err
			}
		}
	}
	b.compare("fork of ten, until each has run true", "empty", times, 1.5)
	b.report.atMost("worker's disk for a child, MiB", b.report.add("worker's disk for a child, 4 GiB", "MiB", taken["4 GiB"]), 32)
	return nil
}

// bytesUnder counts each file's blocks once.
func bytesUnder(dir string) (total float64) {
	seen := map[uint64]bool{}
	_ = filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var st unix.Stat_t
		if unix.Lstat(path, &st) == nil && !seen[st.Ino] {
			seen[st.Ino] = true
			total += float64(st.Blocks * 512)
		}
		return nil
	})
	return total
}
