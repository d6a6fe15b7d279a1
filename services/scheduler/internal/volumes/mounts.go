package volumes

import (
	"cmp"
	"encoding/json"
	"path"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
)

// Mount is a volume in a sandbox or a capture. Their rows keep a list of these as JSON.
type Mount struct {
	// Slot is the guest's spare drive that has it.
	Slot     int32  `json:"slot"`
	VolumeID string `json:"volume_id"`
	Name     string `json:"name"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only"`
	// Copy is set if it came with a capture. It then has no attachment, and its volume may be gone.
	Copy bool `json:"copy"`
	// Digest is the version that it has or builds on, which so stays in the store. It is empty for none.
	Digest      string `json:"digest"`
	StoredBytes int64  `json:"stored_bytes"`
}

// Writes reports whether captures of it are the volume's commits.
func (m Mount) Writes() bool { return !m.ReadOnly && !m.Copy }

// Mounts are all of one sandbox or capture.
type Mounts []Mount

// Decode reads a row's column.
func Decode(column []byte) (mounts Mounts) {
	_ = json.Unmarshal(column, &mounts) // Encode wrote it, or it is null.
	return mounts
}

// Encode gives nil for none.
func (ms Mounts) Encode() []byte {
	if len(ms) == 0 {
		return nil
	}
	column, _ := json.Marshal(ms) // Strings and numbers always marshal.
	return column
}

// Writes reports whether any of them does.
func (ms Mounts) Writes() bool { return slices.ContainsFunc(ms, Mount.Writes) }

// Attached reports whether any of them is not a copy.
func (ms Mounts) Attached() bool {
	return slices.ContainsFunc(ms, func(m Mount) bool { return !m.Copy })
}

// At gives the one in a slot, or nil.
func (ms Mounts) At(slot int32) *Mount {
	if i := slices.IndexFunc(ms, func(m Mount) bool { return m.Slot == slot }); i >= 0 {
		return &ms[i]
	}
	return nil
}

// InLockOrder sorts them as their volumes are locked, so that no two transactions wait for each other.
func (ms Mounts) InLockOrder() Mounts {
	return slices.SortedFunc(slices.Values(ms), func(a, b Mount) int { return cmp.Compare(a.VolumeID, b.VolumeID) })
}

// Copies is what a new sandbox gets of a capture's.
func (ms Mounts) Copies() Mounts {
	copies := slices.Clone(ms)
	for i := range copies {
		copies[i].Copy = true
	}
	return copies
}

// Like reports whether a guest with these would find the others in the same places.
func (ms Mounts) Like(others Mounts) bool {
	for _, m := range ms {
		other := others.At(m.Slot)
		if other == nil || other.VolumeID != m.VolumeID || other.Path != m.Path || other.ReadOnly != m.ReadOnly {
			return false
		}
	}
	return len(ms) == len(others)
}

// Describe is for the API.
func (ms Mounts) Describe() (described []*airlockv1.VolumeMount) {
	for _, m := range ms {
		described = append(described, &airlockv1.VolumeMount{Volume: m.Name, Path: m.Path, ReadOnly: m.ReadOnly, Copy: m.Copy})
	}
	return described
}

// With gives a mount the first free slot. For a guest that boots, it replaces a copy at its path.
func (ms Mounts) With(added Mount, boots bool) (Mounts, error) {
	ms = slices.Clone(ms)
	if boots {
		if i := slices.IndexFunc(ms, func(m Mount) bool { return m.Copy && m.Path == added.Path }); i >= 0 {
			added.Slot = ms[i].Slot
			ms = slices.Delete(ms, i, i+1)
		}
	}
	for _, m := range ms {
		if err := checkApart(m, added); err != nil {
			return nil, err
		}
	}
	if len(ms) >= guest.VolumeSlots {
		return nil, apierr.Invalid.New("volumes: a sandbox takes up to %d, with those of its snapshot", guest.VolumeSlots)
	}
	for ms.At(added.Slot) != nil {
		added.Slot++
	}
	return append(ms, added), nil
}

func checkApart(m, added Mount) error {
	switch {
	case m.Copy && m.Path == added.Path:
		return apierr.Invalid.New("volumes: the snapshot has a copy of %q mounted on %q; "+
			"choose another path, or add --boot-from-disk to replace it", m.Name, m.Path)
	case within(m.Path, added.Path) || within(added.Path, m.Path):
		return apierr.Invalid.New("volumes: %q and %q overlap; give each volume a path of its own", m.Path, added.Path)
	case !m.Copy && m.VolumeID == added.VolumeID:
		return apierr.Invalid.New("volumes: %q is given twice", m.Name)
	}
	return nil
}

func within(inner, outer string) bool { return strings.HasPrefix(inner+"/", outer+"/") }

// CleanPath gives a mount's path in its one spelling.
func CleanPath(text string) (string, error) {
	clean := path.Clean(text)
	if !path.IsAbs(clean) || clean == "/" || strings.ContainsFunc(clean, func(r rune) bool { return r < ' ' }) {
		return "", apierr.Invalid.New("volumes: %q is no place to mount one; want an absolute path such as /data", text)
	}
	for _, kernels := range []string{"/dev", "/proc", "/sys"} {
		if within(clean, kernels) {
			return "", apierr.Invalid.New("volumes: %s is the kernel's; choose a path such as /data", kernels)
		}
	}
	return clean, nil
}
