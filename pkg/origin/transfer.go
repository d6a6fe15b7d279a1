package origin

import (
	"context"
	"errors"
	"os"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/snapshot"
)

// Publish puts what the object store lacks of the origin there. It looks for every part, since any
// may have been collected, except disks that are cut into chunks: the record keeps those for their sandboxes.
func (f Folder) Publish(ctx context.Context, layers *layer.Store, tenant *snapshot.Space) error {
	m, err := f.Manifest()
	if err != nil {
		return err
	}
	public, own := tenant.Public(), tenant.Under(m.ChunkKeyID())
	if own.KeyID() != m.ChunkKeyID() {
		return errors.New("the sandbox's template is under another tenant's key")
	}
	group, going := errgroup.WithContext(ctx)
	for name, sum := range m.Disks {
		if !strings.HasSuffix(f.disk(name), layer.PinSuffix) {
			group.Go(func() error {
				return public.PutDisk(going, sum, func() (string, error) { return f.wholeDisk(name, sum) })
			})
		}
	}
	for _, file := range m.Files {
		group.Go(func() error {
			_, err := layers.Upload(going, own, file, nil)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return public.PutManifest(ctx, m)
}

func (s *Store) linkDisks(ctx context.Context, public *snapshot.Space, m *snapshotv1.Manifest, into Folder) error {
	group, ctx := errgroup.WithContext(ctx)
	for name, sum := range m.Disks {
		group.Go(func() error { return s.disks.link(ctx, public, sum, into.Path(name)) })
	}
	return group.Wait()
}

// Fetch fills an empty folder from the object store. Its chunks come when they are read.
func (s *Store) Fetch(ctx context.Context, tenant *snapshot.Space, digest string, into Folder) error {
	m, err := tenant.Public().GetManifest(ctx, digest)
	if err != nil {
		return err
	}
	if err := tenant.OpenTemplate(m); err != nil {
		return err
	}
	if err := into.write(templateFile, snapshot.TemplateOf(m.Manifest)); err != nil {
		return err
	}
	if err := s.linkDisks(ctx, tenant.Public(), m.Manifest, into); err != nil {
		return err
	}
	if err := into.pinFiles(s.host.Layers(), m); err != nil {
		return err
	}
	return os.WriteFile(into.Path(manifestFile), m.Bytes, 0o400)
}

// noteFirstReads tells the next worker that boots a template what to fetch ahead.
func (f Folder) noteFirstReads(ctx context.Context, m *machine.Machine, public *snapshot.Space, disks map[string]string) {
	const patience = 5 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for name, sum := range disks {
		if windows := m.FirstReads(ctx, f.Path(name+layer.PinSuffix)); len(windows) > 0 {
			_ = public.PutFirstReads(ctx, sum, windows) // It is only a hint.
		}
	}
}
