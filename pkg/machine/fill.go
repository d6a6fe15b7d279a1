package machine

import (
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/sparse"
)

const (
	// fillDelay leaves the host to a new machine's first commands.
	fillDelay = 3 * time.Second
	// fillPause follows a failure, or a look at a cache that is full.
	fillPause = 10 * time.Second
	// At most fillBatch chunks are fetched between two looks at the room that is left.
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
	if m.server() == nil {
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
		for lacking := append(first, rest...); len(lacking) > 0; {
			tried, err := m.fillWith(lacking)
			if err != nil && !apierr.Damaged.Has(err) {
				return false
			}
			whole = whole && err == nil
			lacking = lacking[tried:]
		}
	}
	return whole
}

// fillWith fetches the first of some chunks, and says how many it tried. It takes turns with the host's other machines.
func (m *Machine) fillWith(lacking []layer.Chunk) (tried int, err error) {
	h := m.host
	select {
	case h.filling <- struct{}{}:
		defer func() { <-h.filling }()
	case <-m.life.Done():
		return 0, m.life.Err()
	}
	batch := batchWithin(lacking, h.FillLimit-h.layers.ChunkBytes())
	if len(batch) == 0 {
		// Chunks that no machine holds give way, but they cost more to count.
		batch = batchWithin(lacking, h.FillLimit-h.layers.SizeOf(h.Pins()...).Chunks)
	}
	if len(batch) == 0 || h.FreeBytes() <= 0 {
		return 0, errNoRoom
	}
	return len(batch), h.layers.FetchAll(m.life, m.source, batch, fillTransfers)
}

// batchWithin takes as many of the first chunks as are sure to fit into room.
func batchWithin(chunks []layer.Chunk, room int64) []layer.Chunk {
	chunks = chunks[:min(len(chunks), fillBatch)]
	for i, c := range chunks {
		room -= int64(c.Pages) * sparse.PageSize
		if room < 0 {
			return chunks[:i]
		}
	}
	return chunks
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
