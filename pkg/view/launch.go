package view

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/unixsock"
)

// The files in a server's folder.
const (
	mountPoint = "files"
	socketFile = "socket"
	logFile    = "log"
)

const device = "/dev/fuse"

// Check reports why views could not be served on this host.
func Check() error {
	f, err := openDevice()
	if err != nil {
		return err
	}
	return f.Close()
}

func openDevice() (*os.File, error) {
	// Not os.OpenFile, which would leave it non-blocking.
	fd, err := unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("sandboxes' disks need FUSE; run `modprobe fuse`, or give the container %s: %w", device, err)
	}
	return os.NewFile(uintptr(fd), device), nil
}

// launch mounts a folder of views in dir, and starts its server as the given user.
func launch(dir string, layers layer.Dir, uid int) error {
	jail := &confine.View{At: filepath.Join(dir, "jail"), Jail: true}
	jail.Binds = []confine.Bind{{Source: string(layers), Target: layersInJail, Writable: true}}
	// The libraries are for a program that was built with cgo.
	for _, path := range []string{"/lib", "/lib64", os.DevNull} {
		if _, err := os.Stat(path); err == nil {
			jail.Binds = append(jail.Binds, confine.Bind{Source: path, Target: path})
		}
	}
	for _, path := range []string{jail.At, filepath.Join(dir, mountPoint)} {
		if err := os.MkdirAll(path, 0o700); err != nil {
			return err
		}
	}
	log, err := os.Create(filepath.Join(dir, logFile))
	if err != nil {
		return err
	}
	defer log.Close()
	listener, err := unixsock.Listen(filepath.Join(dir, socketFile))
	if err != nil {
		return err
	}
	defer listener.Close()
	socket, err := listener.File()
	if err != nil {
		return err
	}
	defer socket.Close()
	nowhere, err := emptyNetwork()
	if err != nil {
		return err
	}
	defer nowhere.Close()
	// With the server holding the only copy, its death fails requests rather than leaving them to hang.
	channel, err := openDevice()
	if err != nil {
		return err
	}
	defer channel.Close()
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read=%d",
		channel.Fd(), maxRequestBytes)
	const flags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC | unix.MS_NOATIME
	if err := unix.Mount(ServerName, filepath.Join(dir, mountPoint), "fuse.airlock", flags, options); err != nil {
		return fmt.Errorf("mount the views: %w", err)
	}
	_, err = confine.Start(confine.Command{
		Path: "/proc/self/exe", Args: []string{ServerName}, Files: []*os.File{nil, log, log, channel, socket},
		UID: uid, Net: nowhere, View: jail, Isolate: true,
	})
	return err
}

func emptyNetwork() (namespace *os.File, err error) {
	err = confine.OnSpareThread(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		namespace, err = os.Open("/proc/thread-self/ns/net")
		return err
	})
	return namespace, err
}

// unmount leaves a server with the mounts that VMMs have of single views. It ends with the last of those.
func unmount(dir string) {
	path := filepath.Join(dir, mountPoint)
	_ = unix.Unmount(path, unix.MNT_DETACH) // It may have been done before.
	// This also takes away the copies in other mount namespaces.
	os.Remove(path)
}
