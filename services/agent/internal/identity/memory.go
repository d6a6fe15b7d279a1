package identity

import (
	"context"
	"os"

	"github.com/airlock/airlock/pkg/api/agentv1"
)

// DropCaches implements agentv1.AgentServiceServer.
func (s *Service) DropCaches(context.Context, *agentv1.DropCachesRequest) (*agentv1.DropCachesResponse, error) {
	// Without a balloon the host gets nothing back, and cache that was shared would be read into private memory.
	if _, err := os.Stat("/sys/bus/virtio/drivers/virtio_balloon"); err != nil {
		return &agentv1.DropCachesResponse{}, nil //nolint:nilerr // Having none is no error.
	}
	if err := os.WriteFile("/proc/sys/vm/drop_caches", []byte("1"), 0); err != nil {
		return nil, err
	}
	// Only large free blocks are reported.
	return &agentv1.DropCachesResponse{}, os.WriteFile("/proc/sys/vm/compact_memory", []byte("1"), 0)
}
