package controlplane

import (
	"fmt"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func TestAncestorsOutlastTheirDeletion(t *testing.T) {
	p := startPlane(t, 1)
	ctx := t.Context()
	replaceByFork := func(id string) string {
		forked := must(p.api.ForkSandbox(ctx, &airlockv1.ForkSandboxRequest{Id: id}))(t)
		must(p.api.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: id}))(t)
		return forked.Children[0].GetSandbox().GetId()
	}
	first := p.create(&airlockv1.CreateSandboxRequest{})
	equal(t, "of the first", len(p.get(first).Ancestors), 0)
	second := replaceByFork(first)
	// As an earlier release leaves it.
	p.exec("UPDATE sandboxes SET ancestors = '{}'")

	saved := must(p.api.CreateSnapshot(ctx, &airlockv1.CreateSnapshotRequest{SandboxId: second}))(t)
	listed := must(p.api.ListSnapshots(ctx, &airlockv1.ListSnapshotsRequest{}))(t).Snapshots[0]
	equal(t, "of a snapshot", fmt.Sprint(listed.Ancestors), fmt.Sprint([]string{second, first}))
	last := p.create(&airlockv1.CreateSandboxRequest{FromSnapshot: saved.Id})
	must(p.api.DeleteSnapshot(ctx, &airlockv1.DeleteSnapshotRequest{Id: saved.Id}))(t)
	line := []string{saved.Id, second, first}
	equal(t, "of its copy", fmt.Sprint(p.get(last).Ancestors), fmt.Sprint(line))

	for range 32 {
		line = append([]string{last}, line...)
		last = replaceByFork(last)
	}
	equal(t, "of a long line", fmt.Sprint(p.get(last).Ancestors), fmt.Sprint(append(line[:31], first)))
}
