package files

import (
	"cmp"
	"context"
	"encoding/base64"
	"os"
	"strings"
	"syscall"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/filetree"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/services/agent/internal/changes"
)

const (
	maxPageSize = 1000
	// maxPageBytes ends a page early, so that it fits a gRPC client's default limit.
	maxPageBytes = 2 << 20
)

// ListFiles implements airlockv1.FileServiceServer. A page's token is its last
// name, so entries that come and go between pages shift no others.
func (s *Service) ListFiles(_ context.Context, req *airlockv1.ListFilesRequest) (*airlockv1.ListFilesResponse, error) {
	t, err := resolve(req)
	if err != nil {
		return nil, err
	}
	after, err := base64.RawURLEncoding.DecodeString(req.PageToken)
	if err != nil {
		return nil, apierr.Invalid.New("page_token: %q is not the next_page_token of an earlier page", req.PageToken)
	}
	size := int(min(cmp.Or(req.PageSize, maxPageSize), maxPageSize))
	names, err := firstNames(t.path, string(after), size+1)
	if err != nil {
		return nil, explain(t.path, err)
	}
	resp, bytes, details := new(airlockv1.ListFilesResponse), 0, detailer{}
	for i, name := range names {
		if i == size || bytes > maxPageBytes {
			resp.NextPageToken = base64.RawURLEncoding.EncodeToString([]byte(names[i-1]))
			break
		}
		info, err := stat(join(t.path, name), false)
		if apierr.NoFile.Has(err) {
			continue
		}
		if err != nil {
			return nil, err
		}
		if req.Detailed {
			details.add(join(t.path, name), info)
		}
		resp.Files, bytes = append(resp.Files, info), bytes+proto.Size(info)
	}
	return resp, nil
}

func join(dir, name string) string { return strings.TrimRight(dir, "/") + "/" + name }

func firstNames(dir, after string, n int) ([]string, error) {
	f, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return filetree.FirstNames(f, after, n)
}

// ListChanges implements airlockv1.FileServiceServer. A page's token is its last path.
func (s *Service) ListChanges(
	ctx context.Context, req *airlockv1.ListChangesRequest,
) (*airlockv1.ListChangesResponse, error) {
	after, err := base64.RawURLEncoding.DecodeString(req.PageToken)
	if err != nil {
		return nil, apierr.Invalid.New("page_token: %q is not the next_page_token of an earlier page", req.PageToken)
	}
	size := int(min(cmp.Or(req.PageSize, maxPageSize), maxPageSize))
	resp := new(airlockv1.ListChangesResponse)
	last, bytes := "", 0
	err = s.Trees.Walk(ctx, string(after), func(c changes.Change) bool {
		if len(resp.Changes) == size || bytes > maxPageBytes {
			resp.NextPageToken = base64.RawURLEncoding.EncodeToString([]byte(last))
			return false
		}
		change := &airlockv1.Change{Kind: c.Kind, Path: rawtext.Encode(c.Path)}
		resp.Changes = append(resp.Changes, change)
		last = c.Path
		bytes += proto.Size(change)
		return true
	})
	if err != nil {
		return nil, explain("/", err)
	}
	return resp, nil
}
