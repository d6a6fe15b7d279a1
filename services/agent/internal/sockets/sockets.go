// Package sockets reads the kernel's table of the workload's TCP sockets.
package sockets

import (
	"encoding/hex"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
)

// The states, as the table has them.
const (
	Established = "01"
	FinWait2    = "05"
	Listening   = "0A"
)

// Socket is one line of the table.
type Socket struct {
	Local, Remote netip.AddrPort
	State         string
}

// Read goes by process 1, since under systemd /proc has no entry for the agent.
func Read() (all []Socket) {
	for _, path := range []string{"/proc/1/net/tcp", "/proc/1/net/tcp6"} {
		table, _ := os.ReadFile(path) // A kernel need not have IPv6.
		all = append(all, Parse(string(table))...)
	}
	return all
}

// Parse gives invalid addresses for a line that is no socket's.
func Parse(table string) (all []Socket) {
	for line := range strings.Lines(table) {
		if f := strings.Fields(line); len(f) > 3 {
			all = append(all, Socket{Local: parseEnd(f[1]), Remote: parseEnd(f[2]), State: f[3]})
		}
	}
	return all
}

// parseEnd reads ADDRESS:PORT in hex, with the address in little-endian words.
func parseEnd(text string) netip.AddrPort {
	address, port, _ := strings.Cut(text, ":")
	raw, _ := hex.DecodeString(address)
	for word := range slices.Chunk(raw, 4) {
		slices.Reverse(word)
	}
	addr, _ := netip.AddrFromSlice(raw)
	number, _ := strconv.ParseUint(port, 16, 16)
	return netip.AddrPortFrom(addr.Unmap(), uint16(number))
}
