package mcpserver

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

const snapshotsPerSandbox = 10

type inSandbox struct {
	Sandbox string `json:"sandbox" jsonschema:"The sandbox's id or name"`
}

func (s *server) sandboxes(ctx context.Context) (lines []string, err error) {
	for sb, err := range s.api.Sandboxes(ctx, &airlockv1.ListSandboxesRequest{Label: []string{label + "=" + s.mark}}) {
		if err != nil {
			return nil, err
		}
		lines = append(lines, fmt.Sprintf("sandbox %s: %s, created %s", title(sb), strings.ToLower(sb.State.String()), sb.CreateTime.AsTime().Format(time.RFC3339)))
	}
	return lines, nil
}

func title(sb *airlockv1.Sandbox) string {
	if sb.Name == "" {
		return sb.Id
	}
	return sb.Id + " (" + sb.Name + ")"
}

func (s *server) snapshots(ctx context.Context) (lines []string, err error) {
	for snapshot, err := range s.api.Snapshots(ctx, "") {
		if err != nil {
			return nil, err
		}
		if strings.HasPrefix(snapshot.Name, s.snapshotPrefix()) {
			lines = append(lines, fmt.Sprintf("snapshot %s: of %s, taken %s", snapshot.Name, snapshot.SandboxId, snapshot.CreateTime.AsTime().Format(time.RFC3339)))
		}
	}
	return lines, nil
}

func (s *server) list(ctx context.Context, _ struct{}) (string, error) {
	sandboxes, err1 := s.sandboxes(ctx)
	snapshots, err2 := s.snapshots(ctx)
	return cmp.Or(strings.Join(append(sandboxes, snapshots...), "\n"), "You have none; create_sandbox makes one."), cmp.Or(err1, err2)
}

// checkRoom needs s.making.
func (s *server) checkRoom(ctx context.Context, more int) error {
	have, err := s.sandboxes(ctx)
	if err == nil && more > s.most-len(have) {
		err = fmt.Errorf("you have %d sandboxes, and may have %d; delete some first", len(have), s.most)
	}
	return err
}

func (s *server) create(ctx context.Context, in struct {
	Snapshot string `json:"snapshot,omitempty" jsonschema:"A snapshot to carry on from"`
	Name     string `json:"name,omitempty" jsonschema:"A name in lower case, which then works in place of its id"`
},
) (string, error) {
	req := proto.CloneOf(s.offer)
	req.Name = in.Name
	if in.Snapshot != "" {
		if !strings.HasPrefix(in.Snapshot, s.snapshotPrefix()) {
			return "", fmt.Errorf("you have no snapshot %.64q; list_sandboxes shows yours", in.Snapshot)
		}
		req.FromSnapshot, req.Template, req.Cpus, req.MemoryMib, req.DiskMib = in.Snapshot, "", nil, nil, nil
	}
	proto.Merge(req, &airlockv1.CreateSandboxRequest{Labels: map[string]string{label: s.mark}})
	s.making.Lock()
	defer s.making.Unlock()
	if err := s.checkRoom(ctx, 1); err != nil {
		return "", err
	}
	sb, err := s.api.CreateSandbox(ctx, req)
	return sb.GetId(), err
}

func (s *server) fork(ctx context.Context, in struct {
	inSandbox
	Count int32 `json:"count,omitempty" jsonschema:"How many copies; default 1"`
},
) (string, error) {
	s.making.Lock()
	defer s.making.Unlock()
	if in.Count = cmp.Or(in.Count, 1); in.Count < 0 {
		return "", fmt.Errorf("count is %d, and must be above zero", in.Count)
	}
	if err := cmp.Or(s.own(ctx, &in.Sandbox), s.checkRoom(ctx, int(in.Count))); err != nil {
		return "", err
	}
	resp, err := s.api.ForkSandbox(ctx, &airlockv1.ForkSandboxRequest{Id: in.Sandbox, Count: &in.Count, Ttl: s.offer.Ttl})
	var lines []string
	for _, child := range resp.GetChildren() {
		lines = append(lines, cmp.Or(child.GetSandbox().GetId(), "failed: "+child.GetProblem().GetMessage()))
	}
	return strings.Join(lines, "\n"), err
}

func (s *server) snapshot(ctx context.Context, in inSandbox) (string, error) {
	s.making.Lock()
	defer s.making.Unlock()
	have, err := s.snapshots(ctx)
	if err == nil && len(have) >= s.most*snapshotsPerSandbox {
		err = fmt.Errorf("you have %d snapshots already; delete some first", len(have))
	}
	if err = cmp.Or(err, s.own(ctx, &in.Sandbox)); err != nil {
		return "", err
	}
	made, err := s.api.CreateSnapshot(ctx, &airlockv1.CreateSnapshotRequest{SandboxId: in.Sandbox, Name: s.snapshotPrefix() + strings.ToLower(rand.Text()[:8])})
	return made.GetName(), err
}

func (s *server) restart(ctx context.Context, in inSandbox) (string, error) {
	if err := s.own(ctx, &in.Sandbox); err != nil {
		return "", err
	}
	sb, err := s.api.RestartSandbox(ctx, &airlockv1.RestartSandboxRequest{Id: in.Sandbox})
	if problem := sb.GetProblem(); problem != nil {
		return "Restarted, but " + problem.Message, nil
	}
	return "Restarted.", err
}

func (s *server) remove(ctx context.Context, in struct {
	ID string `json:"id" jsonschema:"A sandbox's id or name, or a snapshot's name"`
},
) (_ string, err error) {
	if strings.HasPrefix(in.ID, s.snapshotPrefix()) {
		_, err = s.api.DeleteSnapshot(ctx, &airlockv1.DeleteSnapshotRequest{Id: in.ID})
	} else if err = s.own(ctx, &in.ID); err == nil {
		_, err = s.api.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: in.ID})
	}
	return "Deleted.", err
}
