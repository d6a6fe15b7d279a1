package qemu

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/sparse"
	"github.com/airlock/airlock/pkg/vmm"
)

// guestMemory reads the guest's memory in QEMU's process.
type guestMemory struct {
	pid   int
	start int64
}

// ReadAt takes half as long as a read of /proc/PID/mem, which copies twice.
func (g guestMemory) ReadAt(p []byte, offset int64) (int, error) {
	local := unix.Iovec{Base: &p[0], Len: uint64(len(p))}
	remote := unix.RemoteIovec{Base: uintptr(g.start + offset), Len: len(p)}
	n, err := unix.ProcessVMReadv(g.pid, []unix.Iovec{local}, []unix.RemoteIovec{remote}, 0)
	if err != nil {
		return 0, fmt.Errorf("read the guest's memory: %w", err)
	}
	if n < len(p) {
		return n, io.ErrUnexpectedEOF
	}
	return n, nil
}

// writtenPages finds the guest's memory, and lists the pages that no longer belong to the
// file that they were mapped from. The kernel has kept that record for us.
func writtenPages(pid int, size int64) (io.ReaderAt, []sparse.Extent, error) {
	proc := fmt.Sprintf("/proc/%d/", pid)
	maps, err := os.ReadFile(proc + "maps")
	if err != nil {
		return nil, nil, err
	}
	var file unix.Stat_t
	if err := unix.Stat(proc+"root"+vmm.JailMemory, &file); err != nil {
		return nil, nil, fmt.Errorf("find the guest's memory file: %w", err)
	}
	start, err := findMapping(string(maps), file.Ino, size)
	if err != nil {
		return nil, nil, err
	}
	pagemap, err := os.Open(proc + "pagemap")
	if err != nil {
		return nil, nil, err
	}
	defer pagemap.Close()
	written, err := privatePages(io.NewSectionReader(pagemap, start/sparse.PageSize*8, size/sparse.PageSize*8))
	return guestMemory{pid, start}, written, err
}

// findMapping returns the address at which a whole file is mapped, given the
// text of /proc/PID/maps.
func findMapping(maps string, inode uint64, size int64) (int64, error) {
	for line := range strings.Lines(maps) {
		fields := strings.Fields(line)
		if len(fields) < 5 || fields[4] != fmt.Sprint(inode) {
			continue
		}
		var start, end int64
		if _, err := fmt.Sscanf(fields[0], "%x-%x", &start, &end); err == nil && start >= 0 && end-start == size {
			return start, nil
		}
	}
	return 0, fmt.Errorf("QEMU has no mapping of %d bytes of guest memory", size)
}

func privatePages(pagemap *io.SectionReader) ([]sparse.Extent, error) {
	const present, swapped, fileBacked = 1 << 63, 1 << 62, 1 << 61
	var extents []sparse.Extent
	buf := make([]byte, 64<<10)
	for at := int64(0); at < pagemap.Size(); {
		entries := buf[:min(int64(len(buf)), pagemap.Size()-at)]
		if _, err := io.ReadFull(pagemap, entries); err != nil {
			return nil, fmt.Errorf("read the page map: %w", err)
		}
		for ; len(entries) > 0; entries, at = entries[8:], at+8 {
			if e := binary.LittleEndian.Uint64(entries); e&(present|swapped) != 0 && e&fileBacked == 0 {
				extents = sparse.Append(extents, sparse.Extent{Offset: at / 8 * sparse.PageSize, Length: sparse.PageSize})
			}
		}
	}
	return extents, nil
}
