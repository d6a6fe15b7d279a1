// Package unixsock opens Unix sockets at paths of any length. The kernel takes
// 107 bytes at most, so it is given a short path through /proc instead.
package unixsock

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Listen creates a socket at path. Closing the listener leaves the file.
func Listen(path string) (*net.UnixListener, error) {
	dir, err := os.OpenFile(filepath.Dir(path), unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(short(dir), filepath.Base(path))})
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", path, err)
	}
	l.SetUnlinkOnClose(false)
	return l, nil
}

// Dial connects to the socket at path. It refuses a link in the last place,
// which whoever owns the folder could have aimed at another socket.
func Dial(ctx context.Context, path string) (net.Conn, error) {
	f, err := os.OpenFile(path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || info.Mode().Type() != os.ModeSocket {
		return nil, fmt.Errorf("%s is not a socket", path)
	}
	return new(net.Dialer).DialContext(ctx, "unix", short(f))
}

func short(f *os.File) string { return fmt.Sprint("/proc/self/fd/", f.Fd()) }
