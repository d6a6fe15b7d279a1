package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// withVolumes creates a sandbox, with each mount as --volume takes it.
func (s *stack) withVolumes(mounts ...string) *box {
	s.t.Helper()
	args := []string{"create"}
	for _, mount := range mounts {
		args = append(args, "--volume", mount)
	}
	return s.own(&airlockv1.Sandbox{Id: s.ok(args...)})
}

func (s *stack) volume(name string) *airlockv1.Volume {
	s.t.Helper()
	return must(s.Client.GetVolume(s.ctx, &airlockv1.GetVolumeRequest{Id: name}))(s.t)
}

// committed reads a file of a volume's last commit.
func (s *stack) committed(volume, path string) string {
	s.t.Helper()
	return strings.TrimSpace(s.http("GET", "/v1/sandboxes/volume:"+volume+"/files?path="+path, "").body)
}

// writeThroughReader is what root can try on /data, down to its device. It prints what succeeded.
const writeThroughReader = `device=$(findmnt -no SOURCE /data); exec 2>/dev/null
	touch /data/new && echo file
	blockdev --setrw $device
	dd if=/dev/zero of=$device bs=4k count=1 oflag=direct && echo device
	mount -o remount,rw /data && echo x >/data/f && sync /data/f && echo remounted
	true`

func TestVolumeHasOneWriterAndManyReaders(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	s.ok("volume", "create", "data")
	s.ok("volume", "create", "other", "--size", "64M")
	writer := s.withVolumes("data:/data", "other:/srv/other")
	writer.want("ls -A /data; su nobody -s /bin/sh -c 'echo one >/data/f'; echo o >/srv/other/f", "")
	s.fails([]string{"create", "--volume", "data:/x"}, "one writer", writer.Id)
	s.fails([]string{"volume", "rm", "data"}, "attached", writer.Id)

	s.ok("volume", "commit", writer.Id)
	writer.sh("echo two >>/data/f")
	reader := s.withVolumes("data:/data:ro")
	reader.want("cat /data/f", "one")
	reader.want(writeThroughReader, "")
	s.fails([]string{"volume", "commit", reader.Id}, "no volume's writer")
	v := s.volume("data")
	equal(t, "who has it", fmt.Sprint(v.WriterId, v.ReaderIds), fmt.Sprint(writer.Id, []string{reader.Id}))
	equal(t, "it has a commit", v.CommitTime != nil && v.StoredBytes > 0, true)
	contains(t, "volume ls", s.ok("volume", "ls"), writer.Id)
	contains(t, "get", s.ok("get", reader.Id), "data:/data:ro")

	s.ok("rm", writer.Id, reader.Id)
	next := s.withVolumes("other:/a:ro", "data:/b")
	next.want("cat /a/f /b/f; echo three >>/b/f; sync", "o\none\ntwo")
	s.ok("rm", "--discard-uncommitted", next.Id)
	equal(t, "after a delete with no commit", s.committed("data", "/f"), "one\ntwo")
	s.ok("volume", "rm", "data", "other")
	equal(t, "volumes left", s.ok("volume", "ls", "--json"), "[]")
}

func TestVolumeFollowsItsSandbox(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	s.ok("volume", "create", "data")
	s.ok("volume", "create", "models")
	s.http("PUT", "/v1/sandboxes/volume:models/files?path=/m", "model")
	b := s.withVolumes("data:/data", "models:/models:ro").withMind()
	b.sh("echo a >/data/f")
	b.pause()
	s.ok("volume", "commit", b.Id)
	equal(t, "after a commit", b.state(), airlockv1.Sandbox_PAUSED)
	equal(t, "a paused one's commit", s.committed("data", "/f"), "a")
	b.sh("echo b >>/data/f")
	b.suspend()
	equal(t, "a suspend's commit", s.committed("data", "/f"), "a\nb")
	b.tell("x", "x")
	b.want("echo 3 >/proc/sys/vm/drop_caches; cat /data/f /models/m; echo c >>/data/f", "a\nb\nmodel")

	s.ok("restart", b.Id)
	b.want("cat /data/f /models/m; touch /models/new 2>/dev/null || echo ' refused'", "a\nb\nc\nmodel refused")

	// A failed sandbox's disk has what was synced.
	_, err := b.try(&airlockv1.ExecRequest{Command: "echo d >>/data/f; sync; echo o >/proc/sysrq-trigger; sleep 999"})
	wantError(t, err, apierr.SandboxEnded, "")
	b.awaitState(airlockv1.Sandbox_FAILED)
	s.ok("rm", b.Id)
	equal(t, "a failed one's commit", s.committed("data", "/f"), "a\nb\nc\nd")
}

func TestVolumeInForksAndRollbacks(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	s.ok("volume", "create", "data")
	b := s.withVolumes("data:/data")
	b.sh("echo a >/data/f; echo a >/root/f")
	saved := b.snapshot()
	b.sh("echo b >>/data/f")
	s.ok("rollback", b.Id, saved.Id)
	b.want("cat /data/f; echo c >>/data/f; echo c >>/root/f", "a")

	children, failures := b.fork(b.ctx, &airlockv1.ForkSandboxRequest{})
	check(t, errors.Join(failures...))
	child := children[0]
	child.sh("echo child >>/data/f")
	child.suspend()
	child.want("echo 3 >/proc/sys/vm/drop_caches; cat /data/f", "a\nc\nchild")
	s.fails([]string{"volume", "commit", child.Id}, "no volume's writer")
	s.ok("rm", child.Id)
	equal(t, "after the child's end", s.committed("data", "/f"), "a\nc")

	s.fails([]string{"rollback", b.Id, saved.Id}, "committed since", "--boot-from-disk", "--rewind-volumes")
	s.ok("rollback", b.Id, saved.Id, "--boot-from-disk")
	b.want("cat /root/f /data/f", "a\na\nc")
	s.ok("rollback", b.Id, saved.Id, "--rewind-volumes")
	equal(t, "once rewound", s.committed("data", "/f"), "a")

	s.ok("rm", b.Id)
	s.ok("volume", "rm", "data")
	heir := s.from(saved.Id)
	heir.want("echo own >>/data/f; sync; echo 3 >/proc/sys/vm/drop_caches; cat /data/f", "a\nown")
	contains(t, "get", s.ok("get", heir.Id), "data:/data (a copy)")
}

func TestVolumeFillsAndGrows(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	s.ok("volume", "create", "small", "--size", "64M")
	b := s.withVolumes("small:/data")
	const take = "fallocate -l %s /data/f 2>&1 && echo fits || true"
	contains(t, "a full volume", b.sh(fmt.Sprintf(take, "100M")), "No space left on device")
	s.ok("volume", "resize", "small", "--size", "256M")
	b.want(fmt.Sprintf(take, "100M"), "fits")
	b.pause()
	s.ok("volume", "resize", "small", "--size", "512M")
	b.want(fmt.Sprintf(take, "400M"), "fits")
	s.ok("rm", b.Id)
	s.ok("volume", "resize", "small", "--size", "20G")
	s.withVolumes("small:/data").want("stat -c %s /data/f; "+fmt.Sprintf(take, "10G"), "419430400\nfits")
	s.fails([]string{"volume", "resize", "small", "--size", "1G"}, "only grow")
}

func TestVolumeRequestsAreChecked(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	for _, name := range []string{"a", "b", "c", "d", "e"} {
		s.ok("volume", "create", name)
	}
	for command, words := range map[string]string{
		"volume create a":                           "already",
		"volume create a/b":                         "name: want",
		"volume create tiny --size 1M":              "size_mib",
		"volume resize a":                           "size",
		"volume rm missing":                         `no volume "missing"`,
		"create --volume missing:/x":                `no volume "missing"`,
		"create --volume a":                         "NAME:/PATH",
		"create --volume ./a:/x":                    "folder of this machine",
		"create --volume a:x":                       "absolute path",
		"create --volume a:/":                       "absolute path",
		"create --volume a:/proc/x":                 "the kernel's",
		"create --volume a:/etc/passwd":             "not a directory",
		"create --volume a:/x --volume b:/x/y":      "overlap",
		"create --volume a:/x --volume a:/y:ro":     "twice",
		"exec volume:a -- true":                     "needs a sandbox",
		"cp volume:a:/missing " + t.TempDir() + "/": "no such file",
		"create --volume a:/a --volume b:/b --volume c:/c --volume d:/d --volume e:/e": "up to 4",
	} {
		s.fails(strings.Fields(command), words)
	}
	equal(t, "sandboxes left", s.ok("ls", "--json"), "[]")
	s.ok("volume", "rm", "a", "b", "c", "d", "e")
}
