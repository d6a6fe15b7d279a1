package e2b

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// idPrefix cannot start the name of one of our snapshots, so such a name gets an underscore.
const idPrefix = "snap-"

func snapshotName(name string) string {
	if name = strings.ToValidUTF8(strings.TrimSuffix(name, ":"+defaultTag), "?"); strings.HasPrefix(name, idPrefix) {
		return "_" + name
	}
	return name
}

func (e *Edge) findSnapshot(ctx context.Context, id string) (*airlockv1.Snapshot, error) {
	name := snapshotName(id)
	found, err := e.api.GetSnapshot(ctx, &airlockv1.GetSnapshotRequest{Id: name})
	if apierr.NoSnapshot.Has(err) && strings.HasPrefix(id, idPrefix) {
		return e.api.GetSnapshot(ctx, &airlockv1.GetSnapshotRequest{Id: name[1:]})
	}
	return found, err
}

func describeSnapshot(s *airlockv1.Snapshot) object {
	name := s.GetName()
	if strings.HasPrefix(name, "_"+idPrefix) {
		name = name[1:]
	}
	return object{"snapshotID": s.GetId(), "names": append([]string{}, strings.Fields(name)...)}
}

func (e *Edge) snapshot(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		Name   string
		Memory *bool
	}
	sb, err := e.find(r)
	if err = cmp.Or(readBody(w, r, &in), err); err != nil {
		return 0, nil, err
	}
	if isFalse(in.Memory) {
		return 0, nil, unsupported("snapshots without memory")
	}
	made, err := e.api.CreateSnapshot(r.Context(), &airlockv1.CreateSnapshotRequest{SandboxId: sb.Id, Name: snapshotName(in.Name)})
	return http.StatusCreated, describeSnapshot(made), err
}

func (e *Edge) listSnapshots(w http.ResponseWriter, r *http.Request) (int, any, error) {
	query, found := r.URL.Query(), []object{}
	if name := query.Get("name"); name != "" {
		s, err := e.findSnapshot(r.Context(), name)
		if apierr.NoSnapshot.Has(err) || err == nil && cmp.Or(query.Get("sandboxID"), s.SandboxId) != s.SandboxId {
			return http.StatusOK, found, nil
		}
		return http.StatusOK, append(found, describeSnapshot(s)), err
	}
	page, err := e.api.ListSnapshots(r.Context(), &airlockv1.ListSnapshotsRequest{SandboxId: query.Get("sandboxID"), PageToken: query.Get("nextToken"), PageSize: int32(limitOf(query))})
	for _, s := range page.GetSnapshots() {
		if s.State == airlockv1.Snapshot_READY && !s.Checkpoint {
			found = append(found, describeSnapshot(s))
		}
	}
	if page.GetNextPageToken() != "" {
		w.Header().Set("X-Next-Token", page.NextPageToken)
	}
	return http.StatusOK, found, err
}
