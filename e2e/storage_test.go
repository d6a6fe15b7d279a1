package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/client"
)

func filesUnder(dir string) (paths []string) {
	_ = filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
}

func (b *box) trySuspend() error {
	_, err := b.Client.SuspendSandbox(client.WithIdempotencyKey(b.ctx, b.t.Name()), &airlockv1.SuspendSandboxRequest{Id: b.Id})
	return err
}

func TestStorageFollowsWhatChanged(t *testing.T) {
	beside(t)
	b := newBox(t).withMind()
	if idle := b.snapshot(); idle.AddedBytes > 4<<20 {
		t.Errorf("an idle guest stored %d bytes", idle.AddedBytes)
	}
	const data = 32 << 20
	b.fillDisk(data)
	first, second := b.snapshot(), b.snapshot()
	if first.AddedBytes < data || second.AddedBytes > 4<<20 || second.SizeBytes < data {
		t.Errorf("the first snapshot added %d bytes, and the second %d of its %d", first.AddedBytes, second.AddedBytes, second.SizeBytes)
	}
}

// fillDisk writes random bytes to /root/data, and returns their checksum.
func (b *box) fillDisk(size int) string {
	b.t.Helper()
	return b.sh(fmt.Sprint("head -c ", size, " /dev/urandom >/root/data; sync; echo 1 >/proc/sys/vm/drop_caches; cksum /root/data"))
}

// With so short a grace, the collector runs during every capture.
func TestStorageIsSealedAndCollected(t *testing.T) {
	beside(t)
	s := private(t, "AIRLOCK_BLOB_GRACE=1s", "AIRLOCK_WORKER_CACHE=1M")
	check(t, s.FillPool(s.ctx, 0))
	b := s.create(&airlockv1.CreateSandboxRequest{}).withMind()
	b.snapshot()
	marker := "marker" + strings.Repeat(b.Id, 2)
	b.tell(marker, marker)
	sum := b.fillDisk(16 << 20)
	first, second := b.snapshot(), b.snapshot()
	for _, path := range filesUnder(s.Home + "/objects") {
		if strings.Contains(path, "/disks/") {
			continue
		}
		content, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue // Collected since it was listed.
		}
		if check(t, err); bytes.Contains(content, []byte(marker)) {
			t.Errorf("%s is not encrypted", path)
		}
	}
	eventually(t, "the cache is within its limit", func() bool { return len(filesUnder(s.Home+"/worker/cache")) == 0 })

	// What it shares with those that go is kept.
	s.ok("secret", "rotate-master-key")
	before := len(filesUnder(s.Home + "/objects"))
	s.ok("rm", b.Id)
	s.ok("snapshot", "rm", b.snapshots()[0].Id, first.Id)
	eventually(t, "garbage has gone", func() bool {
		all := filesUnder(s.Home + "/objects")
		return len(all) < before && !strings.Contains(fmt.Sprint(all), "/trash/")
	})
	heir := s.from(second.Id)
	heir.want("cksum /root/data", sum)
	s.ok("snapshot", "rm", second.Id)
	heir.suspend()
	heir.want("cksum /root/data", sum)

	// A sandbox that has never been captured keeps nothing in the store, and puts its origin back.
	fresh := s.create(&airlockv1.CreateSandboxRequest{}).withMind()
	s.ok("rm", heir.Id)
	eventually(t, "the store is empty, origins and all", func() bool { return len(filesUnder(s.Home+"/objects")) == 1 })
	fresh.suspend()
	fresh.tell("a", "a")
}
