package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"slices"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/chunks"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/ports"
)

// PortConn is a TCP connection to a server in a sandbox. One goroutine may read while another writes.
type PortConn struct {
	*chunks.Reader
	stream grpc.BidiStreamingClient[airlockv1.ConnectPortRequest, airlockv1.ConnectPortResponse]
	cancel context.CancelFunc
}

// DialPort wakes the sandbox if need be. The connection lasts no longer than ctx.
func (c *Client) DialPort(ctx context.Context, sandbox string, port int32) (*PortConn, error) {
	ctx, cancel := context.WithCancel(ctx)
	stream, err := c.ConnectPort(ctx)
	var first *airlockv1.ConnectPortResponse
	if err == nil {
		_ = stream.Send(&airlockv1.ConnectPortRequest{SandboxId: sandbox, Port: port}) // Receiving says why it failed.
		first, err = stream.Recv()
	}
	if err != nil {
		cancel()
		return nil, err
	}
	return &PortConn{chunks.NewReader(first, func() (*airlockv1.ConnectPortResponse, error) {
		resp, err := stream.Recv()
		if resp.GetFinished() {
			err = io.EOF
		}
		return resp, err
	}), stream, cancel}, nil
}

func (p *PortConn) Write(data []byte) (n int, err error) {
	for piece := range slices.Chunk(data, limits.ChunkBytes) {
		if err := p.stream.Send(&airlockv1.ConnectPortRequest{Data: bytes.Clone(piece)}); errors.Is(err, io.EOF) {
			return n, io.ErrClosedPipe
		} else if err != nil {
			return n, err
		}
		n += len(piece)
	}
	return n, nil
}

// CloseWrite tells the server that no more will come.
func (p *PortConn) CloseWrite() error { return p.stream.CloseSend() }

// Wait returns once all that was written has arrived. Call it after CloseWrite, and after reading to the end.
func (p *PortConn) Wait() error {
	if _, err := p.stream.Recv(); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// Close drops what has not arrived yet.
func (p *PortConn) Close() error {
	p.cancel()
	return nil
}

// PreviewURL is where a port is served over HTTP. Unless it is public, a request needs a token.
func (c *Client) PreviewURL(ctx context.Context, sandbox string, port int32) (*url.URL, error) {
	server, err := c.GetServer(ctx, &airlockv1.GetServerRequest{})
	api, unread := readURL(c.url)
	if err = cmp.Or(err, unread); err != nil {
		return nil, err
	}
	return &url.URL{Scheme: api.Scheme, Host: fmt.Sprint(port, "-", sandbox, ".", ports.Authority(server.PreviewDomain, api.Host)), Path: "/"}, nil
}
