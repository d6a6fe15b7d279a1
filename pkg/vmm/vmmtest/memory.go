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
	// The guest reports a part every two seconds, and says nothing when it is through.
	for deadline := time.Now().Add(patience); full-used() < 200 && time.Now().Before(deadline); {
		time.Sleep(time.Second)
	}
	t.Logf("the VMM had %d MiB, then %d, then %d", idle, full, used())
	if full-idle < 200 || full-used() < 200 {
		t.Error("the host did not get most of 256 MiB back")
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
