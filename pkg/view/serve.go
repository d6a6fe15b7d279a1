// Package view shows layers to VMMs as files, through FUSE.
//
// The server is a process of its own, since VMs outlive the worker. It is this same program
// under another name, so any program that has this package can be one. It has no privileges,
// no network and no keys: it reads layers, writes to tops, and asks the worker for chunks.
// Each worker process starts its own, which ends once that worker and its VMs have gone.
package view

import (
	"fmt"
	"net"
	"os"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
)

const (
	// ServerName as its first argument makes a program the server.
	ServerName = "airlock-views"
	// The descriptors that it inherits.
	fuseFD     = 3
	listenerFD = 4
	// layersInJail is where it finds the layers.
	layersInJail = "/state"

	// maxRequestBytes bounds what the server holds for one of a VMM's threads.
	maxRequestBytes = 1 << 20
	// maxReadsAhead is high, so that the reads of stalled VMs leave room for those of others.
	maxReadsAhead = 4096
)

func init() {
	if os.Args[0] != ServerName {
		return
	}
	if err := serve(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// serve returns when the last mount of its views has gone.
func serve() error {
	listener, err := net.FileListener(os.NewFile(listenerFD, "listener"))
	if err != nil {
		return err
	}
	s := newServer(layer.NewReader(layersInJail))
	files, err := fuse.NewServer(&fileSystem{RawFileSystem: fuse.NewDefaultRawFileSystem(), server: s},
		fmt.Sprint("/dev/fd/", fuseFD), &fuse.MountOptions{
			MaxWrite:      maxRequestBytes,
			MaxBackground: maxReadsAhead,
			DisableXAttrs: true,
			DisableSplice: true,
			// Otherwise the kernel would ask for a file's attributes before each read.
			ExplicitDataCacheControl: true,
		})
	if err != nil {
		return err
	}
	s.resized = func(node uint64) { files.InodeNotify(node, -1, 0) }
	control := grpc.NewServer()
	layerv1.RegisterViewServiceServer(control, s)
	failed := make(chan error, 1)
	go func() { failed <- control.Serve(listener) }()
	go func() {
		files.Serve()
		failed <- nil
	}()
	// A merged layer's files take room on the disk until the server closes them.
	for tick := time.Tick(time.Second); ; {
		select {
		case <-tick:
			s.layers.Refresh()
		case err := <-failed:
			return err
		}
	}
}
