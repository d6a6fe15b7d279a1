package snapshots

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/api/snapshotv1"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/origin"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/sparse"
)

// fewChanges is the most changed windows that say something of what a guest will need first.
const fewChanges = 192

// upload puts a saved machine into the store.
type upload struct {
	layers *layer.Store
	space  *snapshot.Space
	dir    string
	// files names the parts to store.
	files []string
	// kept are manifests that are sure to be in the store, with all that they name.
	kept []*snapshot.Manifest
	// volumes have been stored already.
	volumes []*snapshotv1.Volume
	// firstReads are those of the machine's own restore.
	firstReads map[string][]int64

	base  *snapshot.Manifest
	known map[layer.ChunkID]bool
	added atomic.Int64
}

func (u *upload) run(ctx context.Context, sandbox string) (*snapshot.Manifest, *fleetv1.SandboxStatus_Captured, error) {
	var err error
	if u.base, err = origin.In(u.dir).Manifest(); err != nil {
		return nil, nil, err
	}
	files, err := u.storeParts(ctx)
	if err != nil {
		return nil, nil, err
	}
	// The origin's platform, since an adopted VM need not run on the one that new VMs get.
	platform := proto.CloneOf(u.base.Platform)
	platform.ManifestFormat = snapshot.ManifestFormat
	manifest, err := snapshot.NewManifest(&snapshotv1.Manifest{
		Origin: u.base.Digest, Platform: platform, KeyId: u.space.KeyID(), SandboxId: sandbox, Files: files,
		Volumes: u.volumes,
	})
	if err != nil {
		return nil, nil, err
	}
	if err := u.space.PutManifest(ctx, manifest); err != nil {
		return nil, nil, err
	}
	captured := &fleetv1.SandboxStatus_Captured{
		Ref:        &snapshotv1.Ref{KeyId: u.space.KeyID(), Digest: manifest.Digest},
		Platform:   platform,
		AddedBytes: u.added.Load(),
	}
	for _, file := range files {
		captured.SizeBytes += sparse.Total(snapshot.Extents(file))
	}
	return manifest, captured, nil
}

// storeParts stores the origin, and all that differs from it.
func (u *upload) storeParts(ctx context.Context) (map[string]*snapshotv1.File, error) {
	originKept := false
	u.known = map[layer.ChunkID]bool{}
	for _, m := range u.kept {
		originKept = originKept || m.Origin == u.base.Digest
		for _, file := range m.Files {
			for _, c := range file.Chunks {
				u.known[layer.ChunkID(c.Id)] = true
			}
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	if !originKept {
		group.Go(func() error { return origin.In(u.dir).Publish(ctx, u.layers, u.space) })
	}
	var mu sync.Mutex
	files := map[string]*snapshotv1.File{}
	for _, name := range u.files {
		group.Go(func() error {
			store := u.storeSmall
			if _, large := layerPins[name]; large {
				store = u.storeLayer
			}
			file, err := store(ctx, name)
			if file != nil {
				mu.Lock()
				defer mu.Unlock()
				files[name] = file
			}
			return err
		})
	}
	return files, group.Wait()
}

// storeSmall gives nil for a note that the machine lacks.
func (u *upload) storeSmall(ctx context.Context, name string) (*snapshotv1.File, error) {
	data, err := os.ReadFile(filepath.Join(u.dir, name))
	if errors.Is(err, fs.ErrNotExist) && slices.Contains(machine.Notes, name) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	file := u.space.Describe(data)
	added, err := u.space.Upload(ctx, file, bytes.NewReader(data))
	u.added.Add(added)
	return file, err
}

func (u *upload) storeLayer(ctx context.Context, name string) (*snapshotv1.File, error) {
	pin := filepath.Join(u.dir, layerPins[name])
	if err := u.layers.Merge(ctx, pin, u.space); err != nil {
		return nil, err
	}
	table, err := u.layers.Table(pin)
	if err != nil {
		return nil, err
	}
	own := table.Parts[len(table.Parts)-1]
	// A restore lays the manifest's chunks over the origin's, and over nothing else.
	if own.KeyId != u.space.KeyID() || len(table.Parts) > 1 && table.Parts[len(table.Parts)-2].KeyId != u.base.ChunkKeyID() {
		return nil, fmt.Errorf("the sandbox's %s has chunks under another key", name)
	}
	own.File.FirstReads = u.likelyReads(name, own.File)
	added, err := u.layers.Upload(ctx, u.space, own.File, u.known)
	u.added.Add(added)
	return own.File, err
}

// likelyReads starts with what the last restore read first. For memory, what the guest has
// changed lately comes next, and if it was never restored lazily, what its template had in use.
func (u *upload) likelyReads(name string, file *snapshotv1.File) []int64 {
	windows := u.firstReads[name]
	if name != snapshot.MemoryFile {
		return windows
	}
	if len(windows) == 0 {
		for _, c := range u.base.Files[name].GetChunks() {
			windows = append(windows, c.Window)
		}
	}
	var changed []int64
	for _, c := range file.Chunks {
		if !u.known[layer.ChunkID(c.Id)] {
			changed = append(changed, c.Window)
		}
	}
	if len(changed) <= fewChanges {
		windows = append(windows, changed...)
	}
	seen := map[int64]bool{}
	windows = slices.DeleteFunc(windows, func(n int64) bool {
		defer func() { seen[n] = true }()
		return seen[n]
	})
	return windows[:min(len(windows), snapshot.MaxFirstReads)]
}
