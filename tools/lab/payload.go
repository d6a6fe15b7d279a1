package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/pkg/vmm/qemu"
)

//go:embed init.sh
var initScript string

var hostRecipe = image.Recipe{
	Name:     "lab",
	Packages: []string{"postgresql", "e2fsprogs", "kmod", "iproute2", "procps", "curl", "git", "qemu-system-x86"},
}

// prepareHost gathers the emulated host's kernel and disks.
func prepareHost(ctx context.Context, cache image.Cache, j job, work string) (*host, error) {
	kernel, err := cache.Kernel(ctx, image.KernelSource{})
	if err != nil {
		return nil, err
	}
	base, err := cache.Root(ctx, image.Base)
	if err != nil {
		return nil, err
	}
	root, err := cache.Root(ctx, hostRecipe)
	if err != nil {
		return nil, err
	}

	tree, payload, scratch := filepath.Join(work, "tree"), filepath.Join(work, "payload.img"), filepath.Join(work, "scratch.img")
	files := map[string]string{"firecracker/firecracker": j.firecracker + "/firecracker", "firecracker/jailer": j.firecracker + "/jailer"}
	for _, name := range []string{"airlock", "airlockd", "airlock-agent", "busybox", "libc.so", "runc"} {
		files["bin/"+name] = filepath.Join(j.bin, name)
	}
	if j.older != "" {
		files["older/firecracker"] = j.older + "/firecracker"
		files["older/jailer"] = j.older + "/jailer"
	}
	for _, test := range j.tests {
		files["tests/"+filepath.Base(test)] = test
	}
	for _, entry := range []string{filepath.Dir(kernel.Path), filepath.Dir(base.Path)} {
		contents, err := os.ReadDir(entry)
		if err != nil {
			return nil, err
		}
		for _, e := range contents {
			files[filepath.Join("cache", filepath.Base(entry), e.Name())] = filepath.Join(entry, e.Name())
		}
	}
	for name, source := range files {
		if err := stage(filepath.Join(tree, name), source); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(
		os.WriteFile(filepath.Join(tree, "job"), []byte(j.script()), 0o644),
		image.PackTree(ctx, payload, "", tree),
		image.MakeDisk(ctx, scratch, "", 64<<10),
	); err != nil {
		return nil, err
	}
	h := &host{kernel: kernel.Path, root: filepath.Join(work, "root.img"), modules: kernel.Modules, payload: payload, scratch: scratch}
	return h, errors.Join(sparse.Copy(h.root, root.Path), addBootFiles(ctx, h.root, filepath.Dir(kernel.Path), work))
}

// addBootFiles puts init into the root, and the module that it needs to reach
// the other disks.
func addBootFiles(ctx context.Context, root, kernelDir, work string) error {
	module, err := fs.Glob(os.DirFS(kernelDir), "*virtio_blk.ko")
	if err != nil || len(module) != 1 {
		return errors.Join(errors.New("the kernel has no virtio_blk module"), err)
	}
	debugfs, err := image.FindProgram("debugfs")
	if err := errors.Join(err,
		stage(filepath.Join(work, "virtio_blk.ko"), filepath.Join(kernelDir, module[0])),
		os.WriteFile(filepath.Join(work, "lab-init"), []byte(initScript), 0o755),
	); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, debugfs, "-w", "-f", "-", root)
	cmd.Dir, cmd.Stdin = work, strings.NewReader("write lab-init lab-init\nwrite virtio_blk.ko virtio_blk.ko\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("debugfs: %w: %s", err, out)
	}
	return nil
}

func stage(to, from string) error {
	from, err := filepath.EvalSymlinks(from)
	if err = errors.Join(err, os.MkdirAll(filepath.Dir(to), 0o755)); err != nil || os.Link(from, to) == nil {
		return err
	}
	return errors.Join(sparse.Copy(to, from), os.Chmod(to, 0o755))
}

// script is what the host runs. The cache is an overlay because it takes a lock
// file, and the guests need noxsave because the emulated SVM mishandles XSAVE.
func (j job) script() string {
	return fmt.Sprintf(`set -e
mkdir -p /tmp/cache /tmp/upper /tmp/work
mount -t overlay -o lowerdir=/lab/cache,upperdir=/tmp/upper,workdir=/tmp/work cache /tmp/cache
export HOME=/root AIRLOCK_TEST_BIN=/lab/bin AIRLOCK_TEST_LAB=1 AIRLOCK_CACHE=/tmp/cache
export AIRLOCK_FIRECRACKER_DIR=/lab/firecracker AIRLOCK_KERNEL_ARGS=%s AIRLOCK_VMM=firecracker
[ ! -d /lab/older ] || export AIRLOCK_TEST_OLDER_FIRECRACKER=/lab/older
cd /tmp
/lab/firecracker/firecracker --version | head -n 1
status=0
for test in /lab/tests/*; do
	echo "lab: $test"
	"$test" -test.v -test.timeout=3h -test.parallel=1 -test.run=%s || status=1
done
exit $status
`, quote("noxsave "+qemu.AvoidCX16), quote(j.run))
}

func quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }
