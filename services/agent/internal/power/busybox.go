package power

import (
	"encoding/binary"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// busyBoxFilter matches the signals that reboot, poweroff and halt of BusyBox send to process 1.
const busyBoxFilter = `pid == 1 && (sig == 10 || sig == 12 || sig == 15) && ` +
	`(COMM == "busybox" || COMM == "reboot" || COMM == "poweroff" || COMM == "halt")`

// signalCounters count those signals on each CPU. The sender has mostly gone by the time
// that its signal is handled, so only the kernel can say which program it was.
type signalCounters []*os.File

// watchBusyBox gives none on a kernel without trace events, where only `reboot -f` works.
func watchBusyBox() (counters signalCounters) {
	const dir = "/sys/kernel/tracing"
	if unix.Mount("tracefs", dir, "tracefs", 0, "") != nil {
		return nil
	}
	text, _ := os.ReadFile(dir + "/events/signal/signal_generate/id")
	_ = unix.Unmount(dir, unix.MNT_DETACH)
	id, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return nil
	}
	event := &unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Config: id, Bits: unix.PerfBitDisabled}
	for cpu := range runtime.NumCPU() {
		fd, err := unix.PerfEventOpen(event, -1, cpu, -1, unix.PERF_FLAG_FD_CLOEXEC)
		if err != nil {
			continue
		}
		counters = append(counters, os.NewFile(uintptr(fd), "signals"))
		if setFilter(fd) {
			_ = unix.IoctlSetInt(fd, unix.PERF_EVENT_IOC_ENABLE, 0) // Then it counts nothing.
		}
	}
	return counters
}

func setFilter(fd int) bool {
	filter := []byte(busyBoxFilter + "\x00")
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.PERF_EVENT_IOC_SET_FILTER,
		uintptr(unsafe.Pointer(&filter[0])))
	return errno == 0
}

func (counters signalCounters) hasSignalled() bool {
	// The kernel counts a signal just after it has woken its receiver.
	time.Sleep(20 * time.Millisecond)
	return slices.ContainsFunc(counters, func(counter *os.File) bool {
		var count uint64
		return binary.Read(counter, binary.NativeEndian, &count) == nil && count > 0
	})
}
