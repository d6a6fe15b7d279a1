package machine

import (
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/layer"
)

const (
	// fillDelay leaves the host to a new machine's first commands.
	fillDelay = 3 * time.Second
	// fillPause follows a failure, or a look at a cache that is full.
	fillPause = 10 * time.Second
	// fillBatch chunks are fetched between two looks at the room that is left.
	fillBatch = 64
	// fillTransfers is low, so that filling takes little from the guests.
	fillTransfers = 2
)

// fetchAhead fetches what the machine is likely to read first.
func (m *Machine) fetchAhead() {
	for _, pin := range m.shownPins() {
		go func() {
			if first, _, err := m.host.layers.Lacking(pin); err == nil {
				// A read that needs one of them finds out what is wrong.
				_ = m.host.layers.FetchAll(m.life, m.source, first, layer.Transfers)
			}
		}()
	}
}

// shownPins has memory first, since a guest can do nothing while it waits for that.
func (m *Machine) shownPins() []string {
	pins := layer.PinsIn(m.spec.Dir)
	pins = slices.DeleteFunc(pins, func(pin string) bool { return !strings.HasPrefix(filepath.Base(pin), sharedPrefix) })
	if mapped, err := layer.ID(m.path(mappedPin)); err == nil {
		pins = slices.DeleteFunc(pins, func(pin string) bool { return strings.Contains(filepath.Base(pin), mapped) })
		pins = slices.Insert(pins, 0, m.path(mappedPin))
	}
	return slices.Concat(pins, []string{m.path(DiskPin)}, VolumePins(m.spec.Dir))
}

// fill fetches all that the machine lacks, so that it soon stops depending on the object store.
func (m *Machine) fill() {
	if m.server == nil {
		return
	}
	for pause := fillDelay; daemon.Sleep(m.life, pause); pause = fillPause {
		if m.fillOnce() {
			return
		}
	}
}

// fillOnce reports whether nothing is lacking any more.
func (m *Machine) fillOnce() bool {
	whole := true
	for _, pin := range m.shownPins() {
		first, rest, err := m.host.layers.Lacking(pin)
		if err != nil {
			return false
		}
		for batch := range slices.Chunk(append(first, rest...), fillBatch) {
			err := m.fillWith(batch)
			if err != nil && !apierr.Damaged.Has(err) {
				return false
			}
			whole = whole && err == nil
		}
	}
	return whole
}

// fillWith takes turns with the host's other machines.
func (m *Machine) fillWith(batch []layer.Chunk) error {
	h := m.host
	select {
	case h.filling <- struct{}{}:
		defer func() { <-h.filling }()
	case <-m.life.Done():
		return m.life.Err()
	}
	full := h.layers.ChunkBytes() >= h.FillLimit && h.layers.SizeOf(h.Pins()...).Chunks >= h.FillLimit
	if full || h.FreeBytes() <= 0 {
		return errNoRoom
	}
	return h.layers.FetchAll(m.life, m.source, batch, fillTransfers)
}

// Lacking lists the chunks of its disk, memory and volumes that are not on the host.
func (m *Machine) Lacking() map[layer.ChunkID]bool {
	lacking := map[layer.ChunkID]bool{}
	for _, pin := range append(VolumePins(m.spec.Dir), m.path(DiskPin), m.path(MemoryPin)) {
		first, rest, _ := m.host.layers.Lacking(pin) // Then it has ended, or has a plain disk.
		for _, c := range append(first, rest...) {
			lacking[c.ID] = true
		}
	}
	return lacking
}
