package client

import (
	"context"
	"io"
	"iter"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/chunks"
)

// Upload writes all of r to the file that req describes. If r or the connection
// fails, the old file stays.
func (c *Client) Upload(ctx context.Context, req *airlockv1.WriteFileRequest, r io.Reader) (*airlockv1.FileInfo, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.WriteFile(ctx)
	if err != nil {
		return nil, err
	}
	return chunks.Upload(stream, req, r, func(data []byte) *airlockv1.WriteFileRequest { return &airlockv1.WriteFileRequest{Data: data} }, nil)
}

// Download writes a file, or a range of it, to w.
func (c *Client) Download(ctx context.Context, req *airlockv1.ReadFileRequest, w io.Writer) (*airlockv1.FileInfo, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.ReadFile(ctx, req)
	if err != nil {
		return nil, err
	}
	first, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	_, err = io.Copy(w, chunks.NewReader(first, stream.Recv))
	return first.Info, err
}

// Files lists all of a folder, page by page.
func (c *Client) Files(ctx context.Context, req *airlockv1.ListFilesRequest) iter.Seq2[*airlockv1.FileInfo, error] {
	return pages(func(token string) ([]*airlockv1.FileInfo, string, error) {
		page := proto.CloneOf(req)
		page.PageToken = token
		resp, err := c.ListFiles(ctx, page)
		return resp.GetFiles(), resp.GetNextPageToken(), err
	})
}

// Changes lists how a sandbox's files differ from its template's, page by page.
func (c *Client) Changes(ctx context.Context, sandbox string) iter.Seq2[*airlockv1.Change, error] {
	return pages(func(token string) ([]*airlockv1.Change, string, error) {
		resp, err := c.ListChanges(ctx, &airlockv1.ListChangesRequest{SandboxId: sandbox, PageToken: token})
		return resp.GetChanges(), resp.GetNextPageToken(), err
	})
}
