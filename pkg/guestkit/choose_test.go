package guestkit

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestChoose(t *testing.T) {
	// A host is described by what works on it.
	for host, want := range map[string]string{
		"":                                    "qemu true KVM is not available",
		"kvm download":                        "qemu true KVM did not boot",
		"kvm installed":                       "qemu true KVM did not boot",
		"kvm installed firecracker":           "firecracker false",
		"kvm download firecracker":            "firecracker false",
		"kvm qemu download firecracker":       "firecracker false",
		"kvm qemu firecracker":                "qemu false Firecracker could not be installed",
		"kvm qemu download":                   "qemu false Firecracker did not boot",
		"kvm qemu installed":                  "qemu false Firecracker did not boot",
		"kvm qemu installed firecracker veto": "qemu false AIRLOCK_VMM",
	} {
		has := func(thing string) bool { return strings.Contains(host, thing) }
		works := func(thing string) error {
			if !has(thing) {
				return errors.New("no")
			}
			return nil
		}
		c := chooser{
			kvm: func() error { return works("kvm") }, haveFirecracker: func() bool { return has("installed") }, probe: works,
			install: func() error {
				if has("veto") || has("installed") {
					t.Errorf("%q: a needless download", host)
				}
				return works("download")
			},
		}.choose(!has("veto"))
		if got := fmt.Sprint(c.VMM, " ", c.Emulated, " ", c.Because); !strings.HasPrefix(got, want) {
			t.Errorf("%q: got %q, want %q", host, got, want)
		}
	}
}
