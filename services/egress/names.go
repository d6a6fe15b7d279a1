package egress

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"sync"
	"time"
)

const (
	maxNames    = 16384
	slotBytes   = 256
	namesFormat = 1
)

// standIns is where names' addresses come from. No host on the internet has one.
var standIns = netip.MustParsePrefix("198.18.0.0/15")

// names gives each name that a guest looks up a stand-in address. Only the name
// is ever dialled, so an address that a guest forges stands for nothing.
//
// The table is in a file that lies with the VM, so what the guest has cached
// outlives this process. Slot 0 holds the format and the slot last used; slot n
// holds a length and the name whose address is n past the range's start.
type names struct {
	file *os.File

	mu       sync.Mutex
	bySlot   map[uint16]string
	byName   map[string]uint16
	last     uint16
	answered map[uint16]time.Time
}

func loadNames(file *os.File) (*names, error) {
	n := &names{file: file, bySlot: map[uint16]string{}, byName: map[string]uint16{}, answered: map[uint16]time.Time{}}
	data, err := io.ReadAll(io.NewSectionReader(file, 0, (maxNames+1)*slotBytes))
	if err != nil {
		return nil, err
	}
	return n, n.parse(data)
}

func (n *names) parse(data []byte) error {
	if len(data) < slotBytes {
		return nil
	}
	if data[0] != namesFormat {
		return fmt.Errorf("the table of names has format %d, and this release reads %d", data[0], namesFormat)
	}
	n.last = binary.BigEndian.Uint16(data[1:])
	for i := 1; i < len(data)/slotBytes; i++ {
		slot := data[i*slotBytes:]
		if name := string(slot[1 : 1+int(slot[0])]); name != "" {
			n.bySlot[uint16(i)], n.byName[name] = name, uint16(i)
		}
	}
	return nil
}

// addressOf reuses a slot once all are taken, but none whose answer is still
// valid. Lookups are too slow to have answered from them all.
func (n *names) addressOf(name string, now time.Time) (netip.Addr, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	slot, known := n.byName[name]
	if !known {
		slot = n.last%maxNames + 1
		for tries := 0; tries < maxNames && now.Sub(n.answered[slot]) < ttlSeconds*time.Second; tries++ {
			slot = slot%maxNames + 1
		}
		entry := make([]byte, slotBytes)
		entry[0] = byte(copy(entry[1:], name))
		_, err1 := n.file.WriteAt(binary.BigEndian.AppendUint16([]byte{namesFormat}, slot), 0)
		_, err2 := n.file.WriteAt(entry, int64(slot)*slotBytes)
		if err := errors.Join(err1, err2); err != nil {
			return netip.Addr{}, err
		}
		delete(n.byName, n.bySlot[slot])
		n.bySlot[slot], n.byName[name], n.last = name, slot, slot
	}
	n.answered[slot] = now
	addr := standIns.Addr().As4()
	binary.BigEndian.PutUint16(addr[2:], slot)
	return netip.AddrFrom4(addr), nil
}

// nameOf returns "" for an address that we did not give out.
func (n *names) nameOf(addr netip.Addr) string {
	if !netip.PrefixFrom(standIns.Addr(), 16).Contains(addr) {
		return ""
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.bySlot[binary.BigEndian.Uint16(addr.AsSlice()[2:])]
}
