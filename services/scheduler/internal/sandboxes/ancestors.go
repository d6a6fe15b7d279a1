package sandboxes

import (
	"cmp"

	"github.com/airlock/airlock/services/scheduler/internal/db"
)

const maxAncestors = 32

// descendFrom lists the ancestors of a child, given its parent's. A long line keeps its
// first member, so that distant relatives still have one in common.
func descendFrom(parent string, ancestors []string) []string {
	line := append([]string{parent}, ancestors...)
	if len(line) > maxAncestors {
		return append(line[:maxAncestors-1], line[len(line)-1])
	}
	return line
}

func sandboxAncestors(row db.Sandbox) []string {
	return recordedOr(row.Ancestors, cmp.Or(row.ParentID, row.FromSnapshot))
}

func snapshotAncestors(row db.Snapshot) []string { return recordedOr(row.Ancestors, row.SandboxID) }

// recordedOr serves the rows of earlier releases, which have only a parent.
func recordedOr(ancestors []string, parent string) []string {
	if len(ancestors) == 0 && parent != "" {
		return []string{parent}
	}
	return ancestors
}
