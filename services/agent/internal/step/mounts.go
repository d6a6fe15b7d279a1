package step

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/agentv1"
)

// mountsDir holds what the present step has mounted, other than caches.
const mountsDir = stepsDir + "/mounts"

func cacheDir(name string) string { return stepsDir + "/caches/" + name }

type binding struct {
	source, target   string
	folder, readOnly bool
}

// prepareMounts returns those nearer the root first.
func prepareMounts(mounts []*agentv1.Step_Mount) (all []binding, err error) {
	for _, dir := range systemMounts {
		all = append(all, binding{source: dir, target: dir, folder: true})
	}
	_ = unix.Unmount(mountsDir, unix.MNT_DETACH) // With the last step's tmpfs mounts.
	if err := errors.Join(os.RemoveAll(mountsDir), mount(mountsDir, mountsDir, "", unix.MS_BIND, "")); err != nil {
		return nil, err
	}
	for i, m := range mounts {
		source, err := fill(fmt.Sprint(mountsDir, "/", i), m)
		if err != nil {
			return nil, err
		}
		info, err := os.Stat(source)
		if err != nil {
			return nil, err
		}
		all = append(all, binding{source, m.Target, info.IsDir(), m.ReadOnly})
	}
	slices.SortStableFunc(all, func(a, b binding) int { return strings.Count(a.target, "/") - strings.Count(b.target, "/") })
	return all, nil
}

// fill makes what is to be mounted, at path or elsewhere, and says where.
func fill(path string, m *agentv1.Step_Mount) (_ string, err error) {
	switch m.Kind {
	case agentv1.Step_Mount_TMPFS:
		if m.SizeBytes > 0 {
			return path, mount("tmpfs", path, "tmpfs", 0, fmt.Sprint("size=", m.SizeBytes))
		}
		return path, mount("tmpfs", path, "tmpfs", 0, "")
	case agentv1.Step_Mount_BIND:
		return path, unpackOne(m.Parcel, path)
	case agentv1.Step_Mount_SECRET:
		err = os.WriteFile(path, []byte(m.Text), 0o400)
	case agentv1.Step_Mount_CACHE:
		if path = cacheDir(m.Text); m.Parcel != nil {
			err = errors.Join(os.RemoveAll(path), unpackOne(m.Parcel, path))
		}
		err = errors.Join(err, os.MkdirAll(path, 0o755))
	}
	return path, errors.Join(err, os.Chown(path, int(m.Uid), int(m.Gid)), unix.Chmod(path, m.Mode))
}

func unpackOne(parcel *agentv1.Step_Parcel, path string) error {
	f, err := openParcel(parcel)
	if err != nil {
		return err
	}
	defer f.Close()
	return (&unpacker{destination: path, exact: true}).unpack(f)
}

// makeTarget runs inside, and leaves the target's path free of links.
func (b *binding) makeTarget() (err error) {
	if _, missing := os.Stat(b.target); missing != nil && b.folder {
		err = os.MkdirAll(b.target, 0o755)
	} else if missing != nil {
		err = errors.Join(os.MkdirAll(filepath.Dir(b.target), 0o755), os.WriteFile(b.target, nil, 0o644))
	}
	if err == nil {
		b.target, err = filepath.EvalSymlinks(b.target)
	}
	return err
}

func (b binding) attach() error {
	// An earlier mount may have covered the target. If that is read-only, mounting says so.
	_ = inside(b.makeTarget)
	at := mergedDir + b.target
	err := unix.Mount(b.source, at, "", unix.MS_BIND|unix.MS_REC, "")
	if err == nil && b.readOnly {
		err = unix.Mount("", at, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
	}
	if err != nil {
		return fmt.Errorf("mount %s: %w", b.target, err)
	}
	if b.target == "/dev" {
		// Our own folders are below it, and `find /` must not lead into them.
		return unix.Unmount(mergedDir+top, unix.MNT_DETACH)
	}
	return nil
}
