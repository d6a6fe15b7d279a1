// Package shape names a template at a size: what an origin and a pool are for.
package shape

import (
	"fmt"

	"github.com/airlock/airlock/pkg/api/fleetv1"
)

// Shape is a template and a size. Unlike its message, it can be a map's key.
type Shape struct {
	Template  string `json:"template"`
	CPUs      int32  `json:"cpus"`
	MemoryMiB int32  `json:"memory_mib"`
	DiskMiB   int32  `json:"disk_mib"`
}

// Default is what a request gets for the parts that it leaves out.
var Default = Shape{Template: "base", CPUs: 1, MemoryMiB: 512, DiskMiB: 8192}

// FromProto converts a message.
func FromProto(p *fleetv1.Shape) Shape {
	return Shape{Template: p.GetTemplate(), CPUs: p.GetCpus(), MemoryMiB: p.GetMemoryMib(), DiskMiB: p.GetDiskMib()}
}

// Proto converts to a message.
func (s Shape) Proto() *fleetv1.Shape {
	return &fleetv1.Shape{Template: s.Template, Cpus: s.CPUs, MemoryMib: s.MemoryMiB, DiskMib: s.DiskMiB}
}

func (s Shape) String() string {
	return fmt.Sprintf("%s (%d vCPU, %d MiB, %d MiB of disk)", s.Template, s.CPUs, s.MemoryMiB, s.DiskMiB)
}
