package kube

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
)

// Secret is a Kubernetes Secret.
type Secret struct {
	// Metadata is passed back as it came. Its resourceVersion makes a save fail if another came between.
	Metadata map[string]any    `json:"metadata"`
	Data     map[string][]byte `json:"data"`
}

func (c *Client) secrets() string { return "/api/v1/namespaces/" + c.Namespace + "/secrets" }

// GetSecret gives an empty one, which SaveSecret makes, if there is none.
func (c *Client) GetSecret(ctx context.Context, name string) (*Secret, error) {
	s := &Secret{Metadata: map[string]any{"name": name}, Data: map[string][]byte{}}
	err := c.call(ctx, http.MethodGet, c.secrets()+"/"+name, nil, s)
	if errors.Is(err, fs.ErrNotExist) {
		return s, nil
	}
	return s, err
}

// SaveSecret stores what GetSecret gave, unless that has been changed since.
func (c *Client) SaveSecret(ctx context.Context, s *Secret) error {
	if s.Metadata["resourceVersion"] == nil {
		return c.call(ctx, http.MethodPost, c.secrets(), s, s)
	}
	name, _ := s.Metadata["name"].(string)
	return c.call(ctx, http.MethodPut, c.secrets()+"/"+name, s, s)
}
