package image

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func bzImage(elf string) []byte {
	var payload bytes.Buffer
	w := gzip.NewWriter(&payload)
	_, _ = w.Write([]byte(elf))
	_ = w.Close()
	file := make([]byte, 1024)
	file[0x1f1] = 1
	copy(file[0x202:], "HdrS")
	binary.LittleEndian.PutUint32(file[0x24c:], uint32(payload.Len()))
	return append(file, payload.Bytes()...)
}

func FuzzUnpackKernel(f *testing.F) {
	good := bzImage(elfMagic + "kernel")
	if elf, err := unpackKernel(good); err != nil || string(elf) != elfMagic+"kernel" {
		f.Fatalf("got %q, %v", elf, err)
	}
	for _, seed := range [][]byte{good, good[:1030], bzImage("no ELF"), []byte(elfMagic), nil} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		if elf, err := unpackKernel(file); err == nil && !bytes.HasPrefix(elf, []byte(elfMagic)) {
			t.Fatalf("accepted %q", elf)
		}
	})
}

func FuzzLoadOrder(f *testing.F) {
	const deps = "k/virtio-net.ko.xz: k/net_failover.ko.xz k/failover.ko.xz\nk/other.ko: k/failover.ko.xz\n"
	wanted := []string{"virtio_net", "built_in"}
	if got := loadOrder(deps, wanted); !slices.Equal(got, []string{"k/failover.ko.xz", "k/net_failover.ko.xz", "k/virtio-net.ko.xz"}) {
		f.Fatalf("got %v", got)
	}
	f.Add(deps)
	f.Fuzz(func(t *testing.T, deps string) {
		if order := loadOrder(deps, wanted); len(slices.Compact(slices.Sorted(slices.Values(order)))) != len(order) {
			t.Fatalf("%v loads a module twice", order)
		}
	})
}

func TestInterruptedBuildIsRunAgain(t *testing.T) {
	c, builds := Cache{Dir: t.TempDir(), Progress: io.Discard}, 0
	build := func(out, _ string) error {
		if builds++; builds == 1 {
			return errors.Join(os.WriteFile(out+"/half", nil, 0o600), errors.New("interrupted"))
		}
		return os.WriteFile(out+"/whole", []byte("x"), 0o600)
	}
	if _, _, err := c.ensure(t.Context(), "entry", "it", build); err == nil {
		t.Fatal("a failed build succeeded")
	}
	// What a build that was killed leaves.
	if err := errors.Join(os.MkdirAll(c.Dir+"/entry.partial/half", 0o700), os.MkdirAll(c.Dir+"/work/root", 0o700)); err != nil {
		t.Fatal(err)
	}
	for range 2 {
		dir, m, err := c.ensure(t.Context(), "entry", "it", build)
		files, _ := filepath.Glob(dir + "/*")
		if err != nil || builds != 2 || !strings.HasPrefix(m.Digest, "sha256:") || len(m.Sums["whole"]) != 64 || !slices.Equal(files, []string{dir + "/" + manifestFile, dir + "/whole"}) {
			t.Fatalf("after %d builds: %v, %v, %v", builds, files, m, err)
		}
	}
}

// fakeApt puts programs on the PATH that print what a host's apt would.
func fakeApt(t *testing.T, targets, config string) {
	dir := t.TempDir()
	for name, output := range map[string]string{"apt-get": targets, "apt-config": config} {
		if err := os.WriteFile(dir+"/"+name, []byte("#!/bin/sh\nprintf '"+output+"'"), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("PATH", dir)
}

func TestTheHostsMirrorAndProxyAreUsed(t *testing.T) {
	const debian = `Other|http://other.test/\nDebian|http://mirror.test/d/\nDebian-Security|http://mirror.test/s/\n`
	for _, c := range []struct{ targets, setting, want string }{
		{debian, "", "http://mirror.test/d/ http://mirror.test/s/"},
		{`Ubuntu|http://mirror.test/u/\n`, "", publicMirror + " " + publicMirror + "-security"},
		{`Ubuntu|http://mirror.test/u/\n`, "http://own.test/", "http://own.test/ "},
	} {
		fakeApt(t, c.targets, "")
		if mirror, security := (Cache{Mirror: c.setting}).mirrors(t.Context()); mirror+" "+security != c.want {
			t.Errorf("got %q and %q, want %q", mirror, security, c.want)
		}
	}
	const proxy = `Acquire::http::Proxy "http://proxy.test:3128";`
	fakeApt(t, "", proxy+`\n`)
	if options := hostAptOptions(t.Context()); !slices.Contains(options, "--aptopt="+proxy) {
		t.Errorf("%q lacks the proxy", options)
	}
}
