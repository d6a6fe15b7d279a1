package qemu

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/pkg/vmm"
)

// The descriptors that QEMU inherits after the standard three.
const (
	monitorFD = 3 + iota
	stateFD
	consoleFD
	firstTapFD
)

// emulatedCPU is x86-64-v2 with AES, which today's binaries assume. Wider
// vector units are slower to emulate than the code that does without them. Without
// arat the guest's kernel would not trust its timer to sleep, and tick 250 times a second.
const emulatedCPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16,+aes,+pclmulqdq,+arat,-svm"

// AvoidCX16 is a kernel argument for emulated CPUs. QEMU 7.2's cmpxchg16b can leak
// a register into the flags, and an interrupt just then panics the kernel's
// allocator. Programs still see the feature in CPUID.
const AvoidCX16 = "clearcpuid=cx16"

// launch is what differs between booting and restoring.
type launch struct {
	args    []string
	binds   []confine.Bind
	memory  string
	monitor *os.File
	state   *os.File
}

// launch starts QEMU as the VM's user, in a root that holds the system's
// libraries and the VM's own files and nothing else.
func (d *Driver) launch(spec vmm.Spec, l launch) (*confine.Process, error) {
	view, err := spec.PrepareJail()
	if err != nil {
		return nil, err
	}
	view.Jail = true
	view.Binds = slices.Concat(view.Binds, l.binds, d.systemBinds(), []confine.Bind{{Source: l.memory, Target: vmm.JailMemory}})
	if !d.info.Emulated {
		view.Devices = []string{"/dev/kvm"}
	}

	memory, err := os.Open(l.memory)
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	// QEMU takes the serial port's descriptor only if it is write-only.
	serial, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", spec.Console.Fd()), os.O_WRONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer serial.Close()
	files := []*os.File{memory, spec.Console, spec.Console, l.monitor, l.state, serial}
	for _, link := range guest.Links {
		tap, err := spec.Net.OpenTap(link)
		if err != nil {
			return nil, err
		}
		defer tap.Close()
		files = append(files, tap)
	}
	return confine.Start(confine.Command{
		Path: d.path, Args: append(d.args(spec), l.args...), Files: files,
		UID: spec.UID, Net: spec.Net.File(), Cgroup: &spec.Cgroup, View: view, Isolate: true,
		Filter: memoryFromStdin,
	})
}

// memoryFromStdin keeps QEMU from writing to the memory file that clones share.
//
// QEMU opens that file for writing even to map it privately, which would let a
// compromised VMM change every other guest. It is the only file that QEMU opens
// with O_RDWR and no other flag. This filter skips that call and has it return
// 0: standard input, where we have put the file, opened read-only. Any other
// way to open it meets a read-only mount.
var memoryFromStdin = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 0}, // The call's number.
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_OPENAT, Jf: 3},
	{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 32}, // Its third argument.
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.O_RDWR, Jf: 1},
	{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO},
	{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
}

func (d *Driver) systemBinds() []confine.Bind {
	paths := []string{"/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/dev/null", "/dev/urandom"}
	if prefix := filepath.Dir(filepath.Dir(d.path)); prefix != "/usr" && prefix != "/" {
		paths = append(paths, prefix)
	}
	var binds []confine.Bind
	for _, p := range paths {
		if _, err := os.Stat(p); err == nil {
			binds = append(binds, confine.Bind{Source: p, Target: p})
		}
	}
	return binds
}

func (d *Driver) args(spec vmm.Spec) []string {
	accel, cpu := "kvm", "host,-vmx,-svm"
	if d.info.Emulated {
		accel, cpu = "tcg,tb-size=64", emulatedCPU
	}
	args := []string{
		d.path, "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-machine", "microvm,memory-backend=ram,suppress-vmdesc=on,mem-merge=off,x-option-roms=on,rtc=on",
		"-accel", accel, "-cpu", cpu, "-smp", fmt.Sprint(spec.CPUs), "-m", fmt.Sprint(spec.MemoryMiB),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,size=%dM,mem-path=%s,share=off", spec.MemoryMiB, vmm.JailMemory),
		"-global", "migration.send-configuration=off",
		"-global", "virtio-mmio.force-legacy=false",
		"-chardev", fmt.Sprintf("socket,id=qmp,fd=%d,server=on,wait=off", monitorFD), "-mon", "chardev=qmp,mode=control",
		"-add-fd", fmt.Sprintf("fd=%d,set=1", consoleFD),
		"-chardev", "file,id=console,path=/dev/fdset/1,append=on", "-serial", "chardev:console",
	}
	for i, disk := range spec.Disks {
		access := "readonly=on"
		if disk.Writable {
			access = fmt.Sprintf("discard=unmap,throttling.bps-total=%d,throttling.iops-total=%d", spec.DiskRate.Bytes, spec.DiskRate.Operations)
		}
		cache := "unsafe"
		if disk.Flushes {
			cache = "writeback"
		}
		args = append(args,
			"-drive", fmt.Sprintf("id=disk%d,file=%s,format=raw,if=none,cache=%s,werror=report,file.locking=off,%s", i, vmm.JailDisk(i), cache, access),
			"-device", fmt.Sprintf("virtio-blk-device,drive=disk%d", i))
	}
	for i, link := range guest.Links {
		args = append(args,
			"-netdev", fmt.Sprintf("tap,id=net%d,fd=%d", i, firstTapFD+i),
			"-device", fmt.Sprintf("virtio-net-device,netdev=net%d,mac=%s", i, link.GuestMAC))
	}
	return args
}

func (d *Driver) kernelArgs() string {
	args := vmm.CommonKernelArgs + " reboot=t"
	if d.info.Emulated {
		// The guest cannot calibrate its clock against an emulated timer, and an
		// emulated CPU does not speculate. Translated code is found by its address,
		// so with random ones every command would translate its libraries anew.
		args += fmt.Sprintf(" tsc_early_khz=%d tsc=reliable no_timer_check mitigations=off norandmaps ", TSCKilohertz()) + AvoidCX16
	}
	return args
}
