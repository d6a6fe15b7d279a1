package vmmtest

import (
	"testing"
	"time"
)

// freedMemory is in a clone, whose memory starts as a shared file.
func (s *suite) freedMemory(t *testing.T) {
	if s.kit.Driver.Info().Name == "qemu" {
		t.Skip("QEMU's balloon would punch holes into the memory that clones share, so it has none")
	}
	large := &suite{kit: s.kit, hw: s.kit.Hardware(1, 512, 128), dir: t.TempDir(), host: s.host}
	large.bootAndSave(t)
	before, m := s.hashData(t, large.origin), large.restore(t, large.origin)
	used := func() int64 { return must(m.Usage())(t).MemoryBytes >> 20 }
	const sum = "md5sum /dev/shm/kept"
	expected, idle := sh(t, m, fill+"/dev/shm/kept; "+sum), used()
	sh(t, m, "mount -o remount,size=300M /dev/shm; head -c 256M /dev/zero >/dev/shm/big")
	full := used()
	sh(t, m, "rm /dev/shm/big")
	// The guest says nothing when it has reported what it freed.
	awaitFall := func(from, by int64) time.Duration {
		began := time.Now()
		for from-used() < by && time.Since(began) < patience {
			time.Sleep(100 * time.Millisecond)
		}
		return time.Since(began)
	}
	took := awaitFall(full, 230)
	t.Logf("the VMM had %d MiB, then %d, and %s after the guest freed that, %d", idle, full, took, used())
	if full-idle < 200 || full-used() < 200 {
		t.Error("the host did not get most of 256 MiB back")
	}
	sh(t, m, "head -c 48M /dev/zero >/root/cached; sync")
	cached := used()
	check(t, m.DropCaches(bounded(t)))
	if awaitFall(cached, 32); cached-used() < 32 {
		t.Errorf("dropping 48 MiB of cache took the VMM from %d MiB to %d", cached, used())
	}
	// Memory that went back is used again, on both sides of a snapshot.
	again := "head -c 32M /dev/urandom >/tmp/new; cp /tmp/new /dev/shm/new; cmp /tmp/new /dev/shm/new; " + sum
	want(t, m, again, expected)
	saved := t.TempDir()
	save(t, m, saved)
	want(t, large.restore(t, saved), "cmp /tmp/new /dev/shm/new && "+again, expected)
	if s.hashData(t, large.origin) != before {
		t.Error("freeing memory changed the origin")
	}
}
