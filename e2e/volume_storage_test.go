package e2e

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// With so small a cache nothing is fetched unasked, and with so short a grace the collector is always at work.
func TestVolumeIsSealedAndCollected(t *testing.T) {
	beside(t)
	s := private(t, "AIRLOCK_BLOB_GRACE=1s", "AIRLOCK_WORKER_CACHE=1M")
	check(t, s.FillPool(s.ctx, 0))
	store := s.Home + "/objects"
	s.ok("volume", "create", "data")
	writer := s.withVolumes("data:/data")
	marker := "marker" + strings.Repeat(writer.Id, 2)
	sum := writer.sh("(echo " + marker + "; head -c 16M /dev/urandom) >/data/f; cksum /data/f")
	s.ok("volume", "commit", writer.Id)
	for _, path := range filesUnder(store) {
		content, err := os.ReadFile(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue // Collected since it was listed.
		}
		if check(t, err); bytes.Contains(content, []byte(marker)) {
			t.Errorf("%s is not encrypted", path)
		}
	}

	s.crash("worker")
	small := writer.sh("head -c 1M /dev/urandom >/data/small; cksum /data/small")
	check(t, os.Rename(store, store+".away"))
	_, err := s.Client.DeleteSandbox(s.ctx, &airlockv1.DeleteSandboxRequest{Id: writer.Id})
	check(t, os.Rename(store+".away", store))
	wantError(t, err, apierr.StoreFailed, "was not deleted")
	s.ok("volume", "commit", writer.Id)
	if added := s.volume("data").AddedBytes; added > 8<<20 {
		t.Errorf("a change of 1 MiB stored %d bytes", added)
	}

	// A reader keeps its version, of which it has fetched little, when the volume moves on.
	s.ok("rm", writer.Id)
	check(t, s.DropCaches())
	reader, next := s.withVolumes("data:/data:ro"), s.withVolumes("data:/data")
	if held := reader.usage().DiskBytes; held > 8<<20 {
		t.Errorf("a new reader has %d bytes on its worker", held)
	}
	next.sh("dd if=/dev/urandom of=/data/f bs=1M count=16 conv=notrunc")
	s.ok("rm", next.Id)
	s.awaitCollection()
	reader.want("cksum /data/f /data/small", sum+"\n"+small)

	// So does a snapshot, when the volume is gone.
	reader.sh("echo 3 >/proc/sys/vm/drop_caches")
	saved := reader.snapshot()
	s.ok("rm", reader.Id)
	s.ok("volume", "rm", "data")
	s.awaitCollection()
	check(t, s.DropCaches())
	heir := s.from(saved.Id)
	heir.want("cksum /data/f", sum)

	s.ok("rm", heir.Id)
	s.ok("snapshot", "rm", saved.Id)
	eventually(t, "the store is empty", func() bool { return len(filesUnder(store)) == 1 })
}
