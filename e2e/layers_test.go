package e2e

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/testenv"
)

func (b *box) usage() *airlockv1.Usage {
	b.t.Helper()
	return must(b.Client.GetUsage(b.ctx, &airlockv1.GetUsageRequest{SandboxId: b.Id}))(b.t)
}

// chunksOf lists the paths in the store of the chunks that the manifests there have for a file.
func (s *stack) chunksOf(space, file string) (paths []string) {
	for _, path := range must(filepath.Glob(s.Home + "/objects/*/" + space + "/manifests/*"))(s.t) {
		m, err := snapshot.ReadManifest(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue // Collected since it was listed.
		}
		check(s.t, err)
		for _, c := range m.Files[file].GetChunks() {
			paths = append(paths, filepath.Join(filepath.Dir(path), "../..", m.ChunkKeyID(), "chunks", hex.EncodeToString(c.Id)))
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// cachedCopy is where the worker would have a chunk of the store.
func (s *stack) cachedCopy(chunk string) string {
	return filepath.Join(machine.StorageDir(s.MachinesDir()), "chunks", filepath.Base(chunk))
}

func sizeOf(path string) int64 {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return info.Size()
}

func flipAByte(path string) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	data[len(data)/2] ^= 1
	return os.WriteFile(path, data, 0o444)
}

// awaitCollection returns once the collector has deleted what is garbage now.
func (s *stack) awaitCollection() {
	s.t.Helper()
	for range 2 {
		stray := must(filepath.Glob(s.Home + "/objects/*/key-*"))(s.t)[0] + "/stray"
		check(s.t, os.WriteFile(stray, nil, 0o444))
		eventually(s.t, "a stray object has been collected", func() bool {
			return !strings.Contains(fmt.Sprint(filesUnder(s.Home+"/objects")), "/stray")
		})
	}
}

// stalls runs a script that is to wait for a cause with the given words, until mend has been called.
func (b *box) stalls(script, words string, mend func()) string {
	b.t.Helper()
	done := make(chan string, 1)
	go func() {
		resp, err := b.try(&airlockv1.ExecRequest{Command: script})
		if err != nil {
			done <- err.Error()
			return
		}
		done <- strings.TrimSpace(resp.Stdout + resp.Stderr)
	}()
	eventually(b.t, "a stall shows, with "+words, func() bool {
		return len(done) > 0 || strings.Contains(b.usage().Stall.GetReason(), words)
	})
	if len(done) > 0 {
		b.t.Errorf("%s did not wait", script)
	}
	mend()
	return <-done
}

// With so small a cache nothing is fetched unasked, and with so short a grace the collector is always at work.
func TestStateComesWhenItIsRead(t *testing.T) {
	beside(t)
	s := private(t, "AIRLOCK_BLOB_GRACE=1s", "AIRLOCK_WORKER_CACHE=1M", "AIRLOCK_STALL_LIMIT=20s")
	check(t, s.FillPool(s.ctx, 0))
	store := s.Home + "/objects"
	const (
		size  = 16 << 20
		fresh = "echo 1 >/proc/sys/vm/drop_caches; "
	)
	first := s.create(&airlockv1.CreateSandboxRequest{})
	sums := map[string]string{}
	for _, name := range []string{"a", "b", "c", "d"} {
		sums[name] = first.sh(fmt.Sprintf("head -c %d /dev/urandom >/root/%s; sync; cksum /root/%[2]s", size, name))
	}
	first.sh(fresh)
	saved := first.snapshot()
	diskChunks := s.chunksOf("key-*", snapshot.DiskFile)
	s.ok("rm", first.Id)
	check(t, s.DropCaches())

	b := s.from(saved.Id)
	b.sh("cksum /etc/passwd")
	if held := b.usage().DiskBytes; held > size {
		t.Errorf("after its first command it has %d bytes of its disk", held)
	}

	t.Run("its snapshot is deleted", func(t *testing.T) {
		b := b.in(t)
		b.ok("snapshot", "rm", saved.Id)
		b.awaitCollection()
		b.want("cksum /root/a", sums["a"])
	})

	t.Run("its next snapshot fetches nothing, and outlives the worker", func(t *testing.T) {
		b := b.in(t)
		b.ok("snapshot", "rm", b.snapshot().Id) // That has what it has read into its memory.
		b.sh("head -c 1M /dev/urandom >/root/new; sync")
		next := b.snapshot()
		if held := b.usage().DiskBytes; next.AddedBytes > 8<<20 || held > 2*size {
			t.Errorf("a change of 1 MiB stored %d bytes, and left %d on the worker", next.AddedBytes, held)
		}
		b.crash("worker")
		check(t, b.DropCaches())
		heir := b.from(next.Id)
		heir.want("cksum /root/new", b.sh("cksum /root/new"))
		b.ok("rm", heir.Id)
		b.ok("snapshot", "rm", next.Id)
	})

	t.Run("the store is down", func(t *testing.T) {
		b := b.in(t)
		check(t, os.Rename(store, store+".away"))
		got := b.stalls("cksum /root/b", "object store failed", func() {
			contains(t, "usage", b.cli("usage", b.Id).stderr, "waiting")
			check(t, os.Rename(store+".away", store))
		})
		equal(t, "after the stall", got, sums["b"])
	})

	t.Run("chunks are damaged", func(t *testing.T) {
		b := b.in(t)
		var cached, unread string
		for _, chunk := range diskChunks {
			if sizeOf(b.cachedCopy(chunk)) > 1<<20 {
				check(t, flipAByte(b.cachedCopy(chunk)))
				cached = chunk
			} else if sizeOf(chunk) > 1<<20 && unread == "" {
				unread = chunk
			}
		}
		equal(t, "a chunk was cached", cached != "", true)
		b.want(fresh+"cksum /root/a /root/b", sums["a"]+"\n"+sums["b"])

		whole := must(os.ReadFile(cached))(t)
		check(t, flipAByte(cached))
		check(t, flipAByte(b.cachedCopy(cached)))
		got := b.stalls(fresh+"cksum /root/a /root/b", filepath.Base(cached), func() { check(t, os.WriteFile(cached, whole, 0o444)) })
		equal(t, "once it is mended", got, sums["a"]+"\n"+sums["b"])
	})

	t.Run("children need no store", func(t *testing.T) {
		b := b.in(t)
		mark := b.sh("head -c 4M /dev/urandom >/root/mark; cksum /root/mark")
		parent := s.in(t).create(&airlockv1.CreateSandboxRequest{})
		sum := parent.fillDisk(size)
		check(t, os.Rename(store, store+".away"))
		children, failures := parent.fork(b.ctx, &airlockv1.ForkSandboxRequest{Count: new(int32(2))})
		check(t, errors.Join(failures...))
		for _, child := range children {
			child.want("cksum /root/data", sum)
		}
		check(t, os.Rename(store+".away", store))

		// What the parent's failed capture has not stored, a child's own does.
		b.ok("rm", parent.Id, children[1].Id)
		children[0].suspend()
		check(t, b.DropCaches())
		children[0].want(fresh+"cksum /root/data", sum)

		// One whose parent has not fetched all keeps what it needs, too.
		children, failures = b.fork(b.ctx, &airlockv1.ForkSandboxRequest{})
		check(t, errors.Join(failures...))
		b.ok("rm", b.Id)
		b.awaitCollection()
		children[0].want("cksum /root/mark /root/c", mark+"\n"+sums["c"])

		check(t, os.Rename(store, store+".away"))
		defer func() { check(t, os.Rename(store+".away", store)) }()
		_, err := children[0].try(&airlockv1.ExecRequest{Command: "cksum /root/d"})
		wantError(t, err, apierr.SandboxEnded, "waited 20s")
	})

	t.Run("templates share", func(t *testing.T) {
		s := s.in(t)
		build := func(word string) (chunks []string) {
			s.build("app:"+word, "--dockerfile", files(t, "Dockerfile", fmt.Sprintf(
				"FROM base\nRUN head -c %d /dev/urandom >/z; cksum /z >/sum\nRUN seq 9999 >/%s; echo %[2]s >/word\n", 2*size, word)))
			return slices.DeleteFunc(s.chunksOf("public", snapshot.DiskFile), func(path string) bool { return sizeOf(path) < 200<<10 })
		}
		before := build("one")
		var added, fetched int64
		for _, chunk := range build("two") {
			if !slices.Contains(before, chunk) {
				added += sizeOf(chunk)
			}
		}
		b := s.of("app:two")
		b.want("cat /word", "two")
		for _, chunk := range before {
			fetched += sizeOf(s.cachedCopy(chunk))
		}
		if len(before) == 0 || added > size/4 || fetched > size/2 {
			t.Errorf("the second version added %d bytes to %d chunks, and its first command fetched %d", added, len(before), fetched)
		}
		// Its own chunks come from another space than the template's.
		own := b.fillDisk(4 << 20)
		b.snapshot()
		for _, chunk := range s.chunksOf("key-*", snapshot.DiskFile) {
			if sizeOf(s.cachedCopy(chunk)) > 0 {
				check(t, flipAByte(s.cachedCopy(chunk)))
			}
		}
		s.ok("template", "rm", "app")
		s.awaitCollection()
		b.want(fresh+"cksum /z /root/data", b.sh("cat /sum")+"\n"+own)
	})
}

func TestARestoredSandboxSoonNeedsNoStore(t *testing.T) {
	first := newBox(t)
	sum := first.fillDisk(16 << 20)
	saved := first.snapshot()
	first.ok("rm", first.Id)
	check(t, first.DropCaches())
	b := first.from(saved.Id)
	eventually(t, "its disk has come unasked", func() bool { return b.usage().DiskBytes > 16<<20 })
	b.want("cksum /root/data", sum)
}

func TestSyncedBytesSurviveTheWorkerAtAnyInstant(t *testing.T) {
	testenv.NeedFull(t)
	beside(t)
	s := private(t)
	check(t, s.FillPool(s.ctx, 0))
	b := s.create(&airlockv1.CreateSandboxRequest{})
	b.sh(`mkdir /root/files; cd /root/files; (
		for ((i = 0; ; i++)); do
			head -c 70000 /dev/urandom | tee $i | md5sum | sed "s/-/$i/" >/dev/shm/next; sync
			cat /dev/shm/next >>/dev/shm/sums; [ -e /dev/shm/stop ] && break
		done; touch /dev/shm/stopped) >/dev/null 2>&1 &`)
	began := time.Now()
	b.snapshot()
	span := min(time.Since(began), time.Second)
	random := rand.New(rand.NewPCG(1, 1))
	var answered []*airlockv1.Snapshot
	for range 5 {
		done := make(chan *airlockv1.Snapshot)
		go func() {
			saved, _ := s.Client.CreateSnapshot(s.ctx, &airlockv1.CreateSnapshotRequest{SandboxId: b.Id})
			done <- saved
		}()
		time.Sleep(time.Duration(random.Int64N(int64(span)))) // This chooses the instant.
		s.crash("worker")
		if saved := <-done; saved != nil {
			answered = append(answered, saved)
		}
	}
	const verify = "touch /dev/shm/stop; until [ -e /dev/shm/stopped ]; do sleep 0.1; done; " +
		"echo 3 >/proc/sys/vm/drop_caches; cd /root/files; md5sum --quiet -c /dev/shm/sums && echo whole"
	answered = append(answered, b.snapshot())
	b.want(verify, "whole")
	s.ok("rm", b.Id)
	for _, saved := range answered[max(0, len(answered)-2):] {
		check(t, s.DropCaches())
		heir := s.from(saved.Id)
		heir.want(verify, "whole")
		s.ok("rm", heir.Id)
	}
}
