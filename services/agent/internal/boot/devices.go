package boot

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/airlock/airlock/pkg/guest"
)

// devicePatience bounds the wait for a disk's device to appear.
const devicePatience = 10 * time.Second

// FindDisks maps labels to devices, with "" for the image. VMMs differ in how
// they order disks.
func FindDisks() (map[string]string, error) {
	for deadline := time.Now().Add(devicePatience); ; time.Sleep(10 * time.Millisecond) {
		disks, err := labelDisks()
		if err == nil || time.Now().After(deadline) {
			return disks, err
		}
	}
}

func labelDisks() (map[string]string, error) {
	sizes, err := deviceSizes()
	if err != nil {
		return nil, err
	}
	disks := map[string]string{}
	for device, size := range sizes {
		// A volume may have any label.
		if size >= guest.DriveBytes(0) {
			continue
		}
		label, err := readLabel(device)
		if err != nil {
			return nil, err
		}
		if label != guest.DiskLabel && label != guest.ModulesLabel && label != guest.LayerLabel {
			label = ""
		}
		disks[label] = device
	}
	if disks[""] == "" || disks[guest.DiskLabel] == "" || disks[guest.ModulesLabel] == "" {
		return nil, fmt.Errorf("want an image, a modules disk and a writable disk, found %q", disks)
	}
	return disks, nil
}

// FindDrives maps the slots of volumes to devices.
func FindDrives() (map[int]string, error) {
	sizes, err := deviceSizes()
	if err != nil {
		return nil, err
	}
	drives := map[int]string{}
	for device, size := range sizes {
		for slot := range guest.VolumeSlots {
			if size == guest.DriveBytes(slot) {
				drives[slot] = device
			}
		}
	}
	return drives, nil
}

func deviceSizes() (map[string]int64, error) {
	devices, _ := filepath.Glob("/dev/vd?") // The pattern is well formed.
	sizes := map[string]int64{}
	for _, device := range devices {
		f, err := os.Open(device)
		if err != nil {
			return nil, err
		}
		sizes[device], err = f.Seek(0, io.SeekEnd)
		f.Close()
		if err != nil {
			return nil, err
		}
	}
	return sizes, nil
}

func readLabel(device string) (string, error) {
	const offset = 1024 + 0x78 // In ext4's superblock.
	f, err := os.Open(device)
	if err != nil {
		return "", err
	}
	defer f.Close()
	label := make([]byte, 16)
	_, err = f.ReadAt(label, offset)
	return string(bytes.TrimRight(label, "\x00")), err
}
