// Package guest holds what host and guest agree on: addresses, disk labels and
// the agent's protocol. Snapshots keep these values, so they never change.
package guest

import (
	"net"
	"net/netip"
)

const (
	// Protocol is the version of the agent's protocol.
	Protocol = 2
	// AgentPort is where the agent listens, on the control link.
	AgentPort = 7070

	// DiskLabel marks the ext4 filesystem that takes the sandbox's writes.
	DiskLabel = "airlock-disk"
	// ModulesLabel marks the one with the kernel's modules. The remaining disk
	// has no label, and is the template's image.
	ModulesLabel = "airlock-modules"
	// LayerLabel marks the one, if there is one, with what a Dockerfile has changed
	// of the image, as a layer of overlayfs.
	LayerLabel = "airlock-layer"
	// BootModulesDir is the folder of the initramfs whose modules the agent
	// loads, in the order of their names.
	BootModulesDir = "modules"

	// DefaultPath is the PATH of commands that are given none.
	DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// AgentPath is the agent's program, for guests that may have no other.
	AgentPath = "/proc/1/exe"
	// AgentProgram is the same for any user, and also where systemd is process 1. The first release has none.
	AgentProgram = "/dev/.airlock-agent"
	// SFTPCommand has that program serve SFTP on its standard streams.
	SFTPCommand = "sftp"
	// DialCommand has it connect those to HOST:PORT. It first writes one byte, once that is open.
	DialCommand = "dial"
	// ProbeCommand has that program succeed if a port of the loopback takes a connection.
	ProbeCommand = "probe"
	// StepCommand has it carry out the airlock.agent.v1.Step in a file.
	StepCommand = "step"
)

// Link is one of a guest's network cards and the host's tap behind it. Every
// guest has the same addresses, since each has a namespace to itself.
type Link struct {
	Tap               string
	HostMAC, GuestMAC net.HardwareAddr
	Host, Guest       netip.Addr
}

var (
	// Workload is the link that the sandbox's programs see as eth0.
	Workload = link("workload", 0)
	// Control is the link that carries the agent's calls.
	Control = link("control", 1)
	// Links lists the cards in the order that a VMM attaches them.
	Links = []Link{Workload, Control}
)

func link(tap string, n byte) Link {
	return Link{
		Tap:      tap,
		HostMAC:  net.HardwareAddr{2, 0xa1, 0, 0, n, 1},
		GuestMAC: net.HardwareAddr{2, 0xa1, 0, 0, n, 2},
		Host:     netip.AddrFrom4([4]byte{100, 64, n, 1}),
		Guest:    netip.AddrFrom4([4]byte{100, 64, n, 2}),
	}
}

// ImpliedRecord marks, among the PAX records of a build's parcel, a folder that is only
// there for what is below it. One that exists already keeps its owner and mode.
const ImpliedRecord = "AIRLOCK.implied"
