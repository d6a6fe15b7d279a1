package origin

import (
	"maps"
	"slices"

	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
)

// maxOrigins bounds the disk that callers can take by asking for odd sizes.
const maxOrigins = 128

// Tidy removes the origins of templates that are gone, and the disks that nothing
// needs. While those disks, and the origins of tenants' templates, take over limit bytes,
// the origins used longest ago go too.
func (s *Store) Tidy(gone []string, limit int64) {
	s.mu.Lock()
	for sh, o := range s.origins {
		if o.users == 0 && slices.Contains(gone, sh.Template) {
			s.evict(sh)
		}
	}
	s.mu.Unlock()
	for unusedFor := spareFor; s.disks.sweep(unusedFor)+s.tenantsBytes() > limit; unusedFor = 0 {
		s.mu.Lock()
		// One whose disks a VM still has would free nothing.
		evicted := unusedFor > 0 || s.evictOldest(func(o *origin) bool { return o.bytes > 0 && Folder(o.dir).holdsAlone() })
		if s.mu.Unlock(); !evicted {
			return
		}
	}
}

func (s *Store) tenantsBytes() (bytes int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for sh, o := range s.origins {
		if o.ready && o.bytes == 0 && template.IsDigest(sh.Template) {
			o.bytes = Folder(o.dir).ownBytes(s.host.Layers())
		}
		bytes += o.bytes
	}
	return bytes
}

// evictOldest needs s.mu.
func (s *Store) evictOldest(may func(*origin) bool) bool {
	idle := slices.DeleteFunc(slices.Collect(maps.Keys(s.origins)), func(sh shape.Shape) bool { return s.origins[sh].users > 0 || !may(s.origins[sh]) })
	if len(idle) > 0 {
		s.evict(slices.MinFunc(idle, func(a, b shape.Shape) int { return s.origins[a].lastUsed.Compare(s.origins[b].lastUsed) }))
	}
	return len(idle) > 0
}

func (s *Store) evict(sh shape.Shape) {
	_ = Folder(s.origins[sh].dir).remove() // The next Open tries again.
	delete(s.origins, sh)
}
