package kube

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
)

// DeleteDaemonSet returns once its pods are gone too.
func (c *Client) DeleteDaemonSet(ctx context.Context, name string) error {
	path := "/apis/apps/v1/namespaces/" + c.Namespace + "/daemonsets/" + name
	err := c.call(ctx, http.MethodDelete, path, map[string]string{"propagationPolicy": "Foreground"}, new(struct{}))
	for err == nil {
		daemon.Sleep(ctx, time.Second)
		err = c.call(ctx, http.MethodGet, path, nil, new(struct{}))
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
