package image

import (
	"bytes"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/guest"
)

// bootModules are what the agent needs before it can reach the modules disk.
var bootModules = []string{"virtio_mmio", "virtio_blk", "virtio_net", "overlay"}

// extractBootModules writes them and what they depend on into out, unpacked and
// numbered in the order of loading. One that is not listed is built in.
func extractBootModules(modules, out string) error {
	deps, err := os.ReadFile(filepath.Join(modules, "modules.dep"))
	if err != nil {
		return err
	}
	for i, file := range loadOrder(string(deps), bootModules) {
		packed, err := os.ReadFile(filepath.Join(modules, file))
		if err != nil {
			return err
		}
		elf, err := unpackELF(packed)
		if err != nil {
			return fmt.Errorf("%s: %w", file, err)
		}
		if err := os.WriteFile(filepath.Join(out, fmt.Sprintf("%02d-%s.ko", i, moduleName(file))), elf, 0o644); err != nil {
			return err
		}
	}
	return nil
}

// loadOrder reads modules.dep, each line of which is loaded from right to left.
func loadOrder(deps string, wanted []string) []string {
	var order []string
	for line := range strings.Lines(deps) {
		files := strings.Fields(strings.Replace(line, ":", " ", 1))
		if len(files) == 0 || !slices.Contains(wanted, moduleName(files[0])) {
			continue
		}
		for _, file := range slices.Backward(files) {
			if !slices.Contains(order, file) {
				order = append(order, file)
			}
		}
	}
	return order
}

func moduleName(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

// Initramfs returns a cpio archive with the agent as init, and the boot modules.
// Equal inputs give equal bytes.
func (k Kernel) Initramfs(agent string) ([]byte, error) {
	init, err := os.ReadFile(agent)
	if err != nil {
		return nil, fmt.Errorf("read the agent: %w", err)
	}
	var a cpio
	a.add("init", unix.S_IFREG|0o755, init)
	a.add(guest.BootModulesDir, unix.S_IFDIR|0o755, nil)
	entries, err := os.ReadDir(k.dir)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		if !strings.HasSuffix(e.Name(), ".ko") {
			continue
		}
		module, err := os.ReadFile(filepath.Join(k.dir, e.Name()))
		if err != nil {
			return nil, err
		}
		a.add(path.Join(guest.BootModulesDir, e.Name()), unix.S_IFREG|0o644, module)
	}
	a.add("TRAILER!!!", 0, nil)
	return a.Bytes(), nil
}

// cpio writes the "newc" format.
type cpio struct{ bytes.Buffer }

func (a *cpio) add(name string, mode int, data []byte) {
	a.WriteString("070701")
	inode := a.Len()
	for _, field := range []int{inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(a, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		a.Write(part)
		a.Write(make([]byte, -a.Len()&3))
	}
}
