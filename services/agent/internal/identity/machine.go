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

// MountVolumes implements agentv1.AgentServiceServer.
func (s *Service) MountVolumes(
	_ context.Context, req *agentv1.MountVolumesRequest,
) (*agentv1.MountVolumesResponse, error) {
	for _, mount := range req.Mounts {
		if err := s.Volumes.Mount(mount); err != nil {
			return nil, err
		}
	}
	return &agentv1.MountVolumesResponse{}, nil
}

// SyncVolumes implements agentv1.AgentServiceServer.
func (s *Service) SyncVolumes(context.Context, *agentv1.SyncVolumesRequest) (*agentv1.SyncVolumesResponse, error) {
	return &agentv1.SyncVolumesResponse{}, s.Volumes.Sync()
}
