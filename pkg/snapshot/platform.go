package snapshot

import (
	"fmt"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// CheckPlatform says why memory that was saved on one platform cannot run on
// another. The host's kernel may differ, or each of its updates would cost every
// suspended sandbox its processes. otherVersions are those of its VMM that the host has besides.
func CheckPlatform(saved, here *snapshotv1.Platform, otherVersions ...string) error {
	var why string
	lacking := slices.DeleteFunc(slices.Clone(saved.GetCpuFeatures()), func(f string) bool { return slices.Contains(here.GetCpuFeatures(), f) })
	switch {
	case !hasVMM(saved, here, otherVersions):
		why = fmt.Sprintf("it needs %s, and the worker runs %s", vmmOf(saved), vmmOf(here))
	case saved.GetCpu() != here.GetCpu():
		why = fmt.Sprintf("it needs the CPU %q, and the worker has %q", saved.GetCpu(), here.GetCpu())
	case len(lacking) > 0:
		why = "it needs CPU features that the worker lacks: " + strings.Join(lacking, ", ")
	case saved.GetAgentProtocol() > here.GetAgentProtocol():
		why = fmt.Sprintf("its agent speaks protocol %d, and the worker only %d", saved.GetAgentProtocol(), here.GetAgentProtocol())
	default:
		return nil
	}
	return CannotRestore(why)
}

// CheckFormat fails if a worker cannot read a snapshot's manifest, and so not even boot its disk.
func CheckFormat(saved, here *snapshotv1.Platform) error {
	if saved.GetManifestFormat() > max(1, here.GetManifestFormat()) {
		return apierr.Incompatible.New("the snapshot is of a later release than the worker; upgrade the worker")
	}
	return nil
}

// CannotRestore is the error for memory that will not run, with the way out.
func CannotRestore(why string) error {
	return apierr.Incompatible.New("the saved memory cannot be restored: %s; to give up its processes and keep what is on its disk, "+
		"use --boot-from-disk (boot_from_disk in the API)", why)
}

func hasVMM(saved, here *snapshotv1.Platform, otherVersions []string) bool {
	restores := func(version string) bool { return Series(version) == Series(saved.GetVmmVersion()) }
	return saved.GetVmm() == here.GetVmm() && saved.GetEmulated() == here.GetEmulated() &&
		(restores(here.GetVmmVersion()) || slices.ContainsFunc(otherVersions, restores))
}

// Series leaves out a VMM's patch level, at which neither changes its format.
func Series(version string) string {
	parts := strings.SplitN(version, ".", 3)
	return strings.Join(parts[:min(2, len(parts))], ".")
}

func vmmOf(p *snapshotv1.Platform) string {
	name := p.GetVmm() + " " + Series(p.GetVmmVersion())
	if p.GetEmulated() {
		name += " (emulated)"
	}
	return name
}
