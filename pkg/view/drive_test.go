package view

import (
	"bytes"
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
)

func TestADriveTakesWritesOnlyWhereItHasAWritableTop(t *testing.T) {
	h := newHost(t, t.TempDir())
	top := func(name string) string {
		check(t, h.layers.Cover(h.pin(name), "", testSize))
		return must(layer.ID(h.pin(name)))(t)
	}
	drive := &layerv1.Drive{View: "drive", Size: 2 * testSize}
	req := &layerv1.AttachRequest{Machine: "machine", Uid: vmUser, Top: top("disk"), Drives: []*layerv1.Drive{drive}}
	check(t, h.server.Attach(t.Context(), req))
	opened := h.open("drive", os.O_RDWR)
	wantRefused := func(what string, offset int64, want error) {
		t.Helper()
		if _, err := opened.WriteAt([]byte{1}, offset); !errors.Is(err, want) {
			t.Errorf("a write %s gave %v, want %v", what, err, want)
		}
	}
	wantRefused("to an empty drive", 0, unix.EROFS)

	drive.Top = top("volume")
	check(t, h.server.Attach(t.Context(), req))
	must(opened.WriteAt([]byte("end"), testSize-3))(t)
	check(t, opened.Sync())
	wantRefused("past the top", testSize, unix.EINVAL)

	drive.ReadOnly = true
	check(t, h.server.Attach(t.Context(), req))
	wantRefused("to a read-only drive", 0, unix.EROFS)
	const punch = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	if err := unix.Fallocate(int(opened.Fd()), punch, 0, testSize); !errors.Is(err, unix.EROFS) {
		t.Errorf("a discard on a read-only drive gave %v", err)
	}
	across := make([]byte, 6)
	must(opened.ReadAt(across, testSize-3))(t)
	if !bytes.Equal(across, []byte("end\x00\x00\x00")) {
		t.Errorf("a read across the top's end gave %q", across)
	}
}
