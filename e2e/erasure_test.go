package e2e

import (
	"bytes"
	"crypto/rand"
	"os"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// objectsWith lists the store's objects that show a text, as they are or unpacked.
func (s *stack) objectsWith(text string) (found []string) {
	unpacker := must(zstd.NewReader(nil))(s.t)
	defer unpacker.Close()
	for _, path := range filesUnder(s.Home + "/objects") {
		if sizeOf(path) > 16<<20 {
			continue // It is "base", or the kernel's modules.
		}
		data, _ := os.ReadFile(path)
		unpacked, _ := unpacker.DecodeAll(data[min(1, len(data)):], nil)
		if bytes.Contains(data, []byte(text)) || bytes.Contains(unpacked, []byte(text)) {
			found = append(found, path)
		}
	}
	return found
}

func TestATenantsDataIsEncryptedAndThenDestroyed(t *testing.T) {
	beside(t)
	operator := private(t, "AIRLOCK_BLOB_GRACE=2s")
	check(t, operator.FillPool(operator.ctx, 0))
	name, s := operator.tenant()
	mark := "private-" + rand.Text()
	context := files(t, "file", mark, "Dockerfile", "FROM base\nCOPY file /file\nENV MARK="+mark+"\n")
	s.build("app", "--memory", "256M", "--dockerfile", context)
	s.setSecret("API", value, "--host", "api.test")
	s.ok("volume", "create", "data", "--size", "64M")
	s.ok("egress", "profile", "set", "web", "--allow", "api.test")
	id := s.ok("create", "--template", "app", "--secret", "API", "--volume", "data:/data", "--allow", "@web")
	b := &box{s, &airlockv1.Sandbox{Id: id}}
	b.sh("cp /file /data/")
	b.snapshot()
	b.suspend()
	equal(t, "objects that show the template", strings.Join(operator.objectsWith(mark), " "), "")

	// A worker with nothing of its own opens all of it again.
	check(t, operator.Down())
	for _, dir := range []string{"origins", "cache", "machines-storage"} {
		check(t, os.RemoveAll(operator.Home+"/worker/"+dir))
	}
	key := s.Access.APIKey
	check(t, operator.Up())
	s = operator.as(key)
	b = &box{s, b.Sandbox}
	b.want("cat /file /data/file; echo $MARK", mark+mark+mark)

	operator.fails([]string{"tenant", "rm", "default"}, "cannot be deleted")
	operator.ok("tenant", "rm", name)
	s.fails([]string{"ls"}, "key")
	operator.fails([]string{"tenant", "rm", name}, "there is no tenant")
	operator.fails([]string{"key", "create", "--tenant", name}, "there is no tenant")
	operator.fails([]string{"tenant", "create", name}, "has been deleted")
	equal(t, "it is listed", strings.Contains(operator.ok("tenant", "ls"), name), false)
	contains(t, "the audit log", operator.ok("audit"), "DeleteTenant")
	eventually(t, "no VM is left", func() bool { return len(operator.leftovers()) == 0 })
	eventually(t, "the store is empty", func() bool { return len(filesUnder(operator.Home+"/objects")) == 1 })
	operator.ok("secret", "rotate-master-key")
}
