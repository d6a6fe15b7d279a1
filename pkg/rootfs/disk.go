package rootfs

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
)

const (
	// labelOffset is in ext4's superblock.
	labelOffset = 1024 + 0x78
	// Each file may take a block for its end, one for its attributes, and an inode.
	bytesPerEntry = 9 << 10
)

// WriteDisk writes the tree into an empty file as ext4, to be mounted read-only.
func (t *Tree) WriteDisk(ctx context.Context, disk *os.File, label string) error {
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		out := bufio.NewWriterSize(w, copyBytes)
		p := newPacker(ctx, out)
		p.adjust = forDisk
		w.CloseWithError(cmp.Or(p.add(t, ".", t.root.inode), p.out.Close(), out.Flush()))
	}()
	room := (t.spooled+t.entries*bytesPerEntry+2*t.nameBytes)*11/10 + 256<<20
	err := tar2ext4.ConvertTarToExt4(r, disk, tar2ext4.MaximumDiskSize(room))
	r.Close()
	if <-done; err != nil {
		return fmt.Errorf("write its disk: %w", err)
	}
	_, err = disk.WriteAt([]byte(label), labelOffset)
	return err
}

func forDisk(h *tar.Header, i *inode) {
	h.AccessTime, h.ChangeTime = h.ModTime, h.ModTime
	for name, value := range i.xattrs {
		if isACL(name) {
			h.PAXRecords[XattrRecord+name] = diskACL([]byte(value))
		}
	}
	for _, child := range i.children {
		// Unless it is marked, overlayfs lists the whiteouts of a folder that only one layer has.
		if child.isWhiteout() {
			h.PAXRecords[XattrRecord+OverlayXattrs+"origin"] = "y"
			break
		}
	}
}

func isACL(xattr string) bool { return strings.HasPrefix(xattr, "system.posix_acl_") }

// diskACL turns an ACL as getxattr gives it into ext4's form, in which only the
// entries for a named user or group have an id.
func diskACL(acl []byte) string {
	const version, namedUser, namedGroup = 1, 2, 8
	out := binary.LittleEndian.AppendUint32(nil, version)
	for rest := acl[min(4, len(acl)):]; len(rest) >= 8; rest = rest[8:] {
		if tag := binary.LittleEndian.Uint16(rest); tag == namedUser || tag == namedGroup {
			out = append(out, rest[:8]...)
		} else {
			out = append(out, rest[:4]...)
		}
	}
	return string(out)
}
