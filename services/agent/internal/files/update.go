package files

import (
	"context"
	"os"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// UpdateFile implements airlockv1.FileServiceServer.
func (s *Service) UpdateFile(_ context.Context, req *airlockv1.UpdateFileRequest) (*airlockv1.FileInfo, error) {
	t, err := resolve(req)
	if err != nil {
		return nil, err
	}
	mode, err := parseMode(req.Mode, 0)
	if err != nil {
		return nil, err
	}
	// The owner comes first, since changing it clears setuid.
	if req.Uid != nil || req.Gid != nil {
		if err := os.Chown(t.path, idOrKeep(req.Uid), idOrKeep(req.Gid)); err != nil {
			return nil, explain(t.path, err)
		}
	}
	if req.Mode != "" {
		if err := os.Chmod(t.path, mode); err != nil {
			return nil, explain(t.path, err)
		}
	}
	return stat(t.path, true)
}

func idOrKeep(id *uint32) int {
	if id == nil {
		return -1
	}
	return int(*id)
}
