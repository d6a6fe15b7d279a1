package boot

import (
	"fmt"
	"os"
)

// The reserve is room for what overlayfs makes as it is mounted. Without it, a full disk would never boot again.
const (
	reserveDir = "/disk/reserve"
	// reserveFolders each take an inode and a block.
	reserveFolders = 8
)

// releaseReserve and holdReserve do what they can, since most boots need neither.
func releaseReserve() { _ = os.RemoveAll(reserveDir) }

func holdReserve() {
	for i := range reserveFolders {
		_ = os.MkdirAll(fmt.Sprint(reserveDir, "/", i), 0o700)
	}
}
