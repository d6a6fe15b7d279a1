package client

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/chunks"
)

// UploadForBuild sends a context or an image's archive, unless the server has it, and
// returns the SHA-256 by which a build names it.
func (c *Client) UploadForBuild(ctx context.Context, archive io.ReadSeeker) (string, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	h := sha256.New()
	if _, err := archive.Seek(0, io.SeekStart); err != nil {
		return "", err
	}
	size, err := io.Copy(h, archive)
	if err != nil {
		return "", err
	}
	first := &airlockv1.WriteUploadRequest{Sha256: fmt.Sprintf("%x", h.Sum(nil)), SizeBytes: size}
	if _, err := c.GetUpload(ctx, &airlockv1.GetUploadRequest{Sha256: first.Sha256}); !apierr.NoUpload.Has(err) {
		return first.Sha256, err
	}
	if _, err := archive.Seek(0, io.SeekStart); err != nil {
		return "", err
	}
	stream, err := c.WriteUpload(ctx)
	if err != nil {
		return "", err
	}
	_, err = chunks.Upload(stream, first, archive, func(data []byte) *airlockv1.WriteUploadRequest { return &airlockv1.WriteUploadRequest{Data: data} }, nil)
	return first.Sha256, err
}
