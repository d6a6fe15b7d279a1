package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/airlock/airlock/pkg/vmm/qemu"
)

// host is the emulated machine. It has no network card.
type host struct{ kernel, root, modules, payload, scratch string }

func (h *host) args() []string {
	// NVMe is built into Debian's cloud kernel, so no initramfs is needed. The
	// tick is periodic because the emulated CPU can lose an interrupt as it leaves
	// a nested guest, and a one-shot timer would then never fire again.
	args := []string{
		"-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio",
		"-accel", "tcg,tb-size=1024", "-machine", "q35", "-cpu", "max", "-smp", "1", "-m", "12G",
		"-kernel", h.kernel,
		"-append", fmt.Sprintf("console=ttyS0 loglevel=3 panic=-1 nohz=off highres=off mitigations=off no_timer_check tsc=reliable tsc_early_khz=%d %s "+
			"root=/dev/nvme0n1 rootwait rw init=/lab-init", qemu.TSCKilohertz(), qemu.AvoidCX16),
	}
	for i, path := range []string{h.root, h.modules, h.payload, h.scratch} {
		drive := fmt.Sprintf("id=disk%d,if=none,format=raw,cache=unsafe,file=%s", i, strings.ReplaceAll(path, ",", ",,"))
		device := "virtio-blk-pci"
		switch path {
		case h.root:
			device = "nvme,serial=root"
		case h.modules, h.payload:
			drive += ",readonly=on"
		}
		args = append(args, "-drive", drive, "-device", fmt.Sprintf("%s,drive=disk%d", device, i))
	}
	return args
}

// run relays the host's console, and fails unless its job succeeded.
func (h *host) run(ctx context.Context) error {
	cmd := exec.CommandContext(ctx, qemu.Program, h.args()...)
	cmd.Stderr = os.Stderr
	console, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	outcome := errors.New("the host ended before its tests did")
	for lines := bufio.NewReader(console); ; {
		line, err := lines.ReadString('\n')
		if err != nil {
			return errors.Join(cmd.Wait(), outcome)
		}
		line = strings.TrimRight(line, "\r\n")
		fmt.Println(line)
		if status, ok := strings.CutPrefix(line, "lab: exit status "); ok && status == "0" {
			outcome = nil
		} else if ok {
			outcome = errors.New("tests failed")
		}
	}
}
