package view

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
)

// drive has a fixed size, and a top at its start once a volume is attached. The rest reads as zeros.
type drive struct {
	size     int64
	top      *layer.Layer
	readOnly bool
}

func openDrive(layers *layer.Reader, asked *layerv1.Drive) (drive, error) {
	if asked.Top == "" {
		return drive{size: asked.Size, readOnly: true}, nil
	}
	top, err := layers.Open(asked.Top, true)
	return drive{size: asked.Size, top: top, readOnly: asked.ReadOnly}, err
}

func (d drive) Size() int64 { return d.size }

func (d drive) Close() {
	if d.top != nil {
		d.top.Close()
	}
}

func (d drive) ReadAt(p []byte, offset int64) (int, error) {
	var inside int64
	if d.top != nil && offset < d.top.Size() {
		inside = min(int64(len(p)), d.top.Size()-offset)
		if _, err := d.top.ReadAt(p[:inside], offset); err != nil {
			return 0, err
		}
	}
	clear(p[inside:])
	return len(p), nil
}

func (d drive) WriteAt(p []byte, offset int64) (int, error) {
	if d.readOnly {
		return 0, unix.EROFS
	}
	return d.top.WriteAt(p, offset)
}

func (d drive) Discard(offset, length int64) error {
	if d.readOnly {
		return unix.EROFS
	}
	return d.top.Discard(offset, length)
}

// filesToSync gives none unless the view is of a drive that takes writes.
func (v *view) filesToSync() []*os.File {
	v.mu.RLock()
	defer v.mu.RUnlock()
	if d, isDrive := v.layer.(drive); isDrive && !d.readOnly {
		return d.top.Files()
	}
	return nil
}
