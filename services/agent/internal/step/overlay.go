package step

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/guest"
	"github.com/airlock/airlock/services/agent/internal/boot"
)

// They are all outside the sandbox's own root filesystem.
const (
	top       = "/dev/.airlock"
	imageDir  = top + "/image"
	layerDir  = top + "/layer"
	mergedDir = top + "/merged"
	diskDir   = top + "/disk"
	stepsDir  = diskDir + "/steps"
)

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	return nil
}

// mountDisks shows the parts of the sandbox's root again, the first time.
func mountDisks() error {
	if _, err := os.Stat(stepsDir); err == nil {
		return nil
	}
	disks, err := boot.FindDisks()
	if err != nil {
		return err
	}
	if err := mount("tmpfs", top, "tmpfs", 0, "mode=700"); err != nil {
		return err
	}
	err = errors.Join(mount(disks[""], imageDir, "ext4", unix.MS_RDONLY, ""), mount(disks[guest.DiskLabel], diskDir, "ext4", unix.MS_NOATIME, ""))
	if layer := disks[guest.LayerLabel]; layer != "" {
		err = errors.Join(err, mount(layer, layerDir, "ext4", unix.MS_RDONLY, ""))
	}
	if err != nil {
		return err
	}
	return errors.Join(os.MkdirAll(layerDir, 0o755), os.MkdirAll(stepsDir, 0o755))
}

func upperDir(step int) string { return stepsDir + "/" + strconv.Itoa(step) }

func countSteps() (n int) {
	for {
		if _, err := os.Stat(upperDir(n + 1)); err != nil {
			return n
		}
		n++
	}
}

// lowers are relative, since a mount's options must fit into a page.
func lowers() (dirs []string) {
	for step := countSteps(); step > 0; step-- {
		dirs = append(dirs, strconv.Itoa(step))
	}
	return append(dirs, layerDir, imageDir)
}

// overlaid runs do while mergedDir shows upper on top of lower.
func overlaid(upper string, lower []string, do func() error) error {
	if err := errors.Join(os.Chdir(stepsDir), os.RemoveAll("work"), os.Mkdir("work", 0o755), os.MkdirAll(upper, 0o755)); err != nil {
		return err
	}
	// With these off, an upper folder holds whole files under their own names.
	options := "redirect_dir=nofollow,metacopy=off,index=off,volatile,workdir=work,upperdir=" + upper + ",lowerdir=" + strings.Join(lower, ":")
	if err := mount("overlay", mergedDir, "overlay", 0, options); err != nil {
		return err
	}
	return errors.Join(do(), unix.Unmount(mergedDir, unix.MNT_DETACH))
}

// inside runs do with mergedDir as the root, so that links lead where they will in the template.
func inside(do func() error) error {
	outside, err := os.Open("/")
	if err != nil {
		return err
	}
	defer outside.Close()
	if err := errors.Join(unix.Chroot(mergedDir), os.Chdir("/")); err != nil {
		return err
	}
	return errors.Join(do(), outside.Chdir(), unix.Chroot("."))
}

// change makes do's writes the next step.
func change(do func() error) error {
	return overlaid(upperDir(countSteps()+1), lowers(), func() error { return inside(do) })
}

// scaffold is a layer that no step keeps.
const scaffold = "scaffold"

// look keeps none of do's writes beyond the next step, which can lay them under its own.
func look(do func() error) error {
	if err := os.RemoveAll(stepsDir + "/" + scaffold); err != nil {
		return err
	}
	return overlaid(scaffold, lowers(), func() error { return inside(do) })
}

// changeOnScaffold is change from outside, and over what look has just written.
func changeOnScaffold(do func() error) error {
	return overlaid(upperDir(countSteps()+1), slices.Insert(lowers(), 0, scaffold), do)
}
