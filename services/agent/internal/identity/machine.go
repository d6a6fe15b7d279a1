package identity

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/agentv1"
)

// Sync implements agentv1.AgentServiceServer.
func (s *Service) Sync(_ context.Context, req *agentv1.SyncRequest) (*agentv1.SyncResponse, error) {
	// One that is stuck, as on a dead FUSE mount, must not gather threads behind it.
	if req.OwnDiskOnly || !s.syncing.TryLock() {
		return &agentv1.SyncResponse{}, s.Disk.Sync()
	}
	defer s.syncing.Unlock()
	unix.Sync()
	return &agentv1.SyncResponse{}, nil
}

// StartSystemd implements agentv1.AgentServiceServer.
func (s *Service) StartSystemd(context.Context, *agentv1.StartSystemdRequest) (*agentv1.StartSystemdResponse, error) {
	return &agentv1.StartSystemdResponse{}, s.Processes.StartSystemd(s.Processes.Env(), s.Power.End)
}

// ShutDown implements agentv1.AgentServiceServer.
func (s *Service) ShutDown(context.Context, *agentv1.ShutDownRequest) (*agentv1.ShutDownResponse, error) {
	s.Power.ShutDown()
	return &agentv1.ShutDownResponse{}, nil
}

// GrowDisk implements agentv1.AgentServiceServer.
func (s *Service) GrowDisk(ctx context.Context, req *agentv1.GrowDiskRequest) (*agentv1.GrowDiskResponse, error) {
	return &agentv1.GrowDiskResponse{}, s.Disk.Grow(ctx, req.SizeBytes)
}
