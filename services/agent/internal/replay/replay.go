// Package replay makes the agent's mutations safe to retry: a call that repeats
// an idempotency key gets the first one's answer, and has no effect. Commands
// are not here, since a retry of one joins its process.
package replay

import (
	"bytes"
	"context"
	"errors"
	"hash"
	"io"
	"slices"
	"sync"

	"github.com/cespare/xxhash/v2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

// maxKeys is how many calls are remembered.
const maxKeys = 4096

var unaryMutations = []string{
	airlockv1.ProcessService_SignalProcess_FullMethodName, airlockv1.ProcessService_ResizeTerminal_FullMethodName,
	airlockv1.FileService_MakeFolder_FullMethodName, airlockv1.FileService_MoveFile_FullMethodName, airlockv1.FileService_RemoveFile_FullMethodName,
	airlockv1.FileService_CreateWatcher_FullMethodName, airlockv1.FileService_DeleteWatcher_FullMethodName,
}

// Memory remembers the calls that had a key. The zero value is ready.
type Memory struct {
	mu    sync.Mutex
	calls map[string]*call
	// order lists the keys of finished calls, oldest first.
	order []string
}

// call's fields are set once done is closed.
type call struct {
	done        chan struct{}
	fingerprint []byte
	response    any
	// request is an empty message of the type that a stream carried.
	request proto.Message
	err     error
}

// begin returns the earlier call with the key, once that is over, or else makes
// this one the first.
func (m *Memory) begin(ctx context.Context, key string) (c *call, first bool, err error) {
	for {
		m.mu.Lock()
		if m.calls == nil {
			m.calls = map[string]*call{}
		}
		if c = m.calls[key]; c == nil {
			defer m.mu.Unlock()
			m.calls[key] = &call{done: make(chan struct{})}
			return m.calls[key], true, nil
		}
		m.mu.Unlock()
		select {
		case <-c.done:
		case <-ctx.Done():
			return nil, false, status.FromContextError(ctx.Err()).Err()
		}
		if c.response != nil || c.err != nil {
			return c, false, c.err
		}
	}
}

// Forget frees the keys of finished calls, which in a fork are another sandbox's.
func (m *Memory) Forget() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, key := range m.order {
		delete(m.calls, key)
	}
	m.order = nil
}

// finish forgets a call that has nothing to replay, so that it can be tried again.
func (m *Memory) finish(key string, c *call) {
	m.mu.Lock()
	defer m.mu.Unlock()
	defer close(c.done)
	if c.response == nil && c.err == nil {
		delete(m.calls, key)
		return
	}
	if m.order = append(m.order, key); len(m.order) > maxKeys {
		delete(m.calls, m.order[0])
		m.order = m.order[1:]
	}
}

func (c *call) check(key string, fingerprint []byte) error {
	if !bytes.Equal(c.fingerprint, fingerprint) {
		return apierr.KeyReused.New("the idempotency key %q was used for another request; use a new key for each", key)
	}
	return nil
}

// Unary is a grpc.UnaryServerInterceptor.
func (m *Memory) Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	key := rpcmeta.Get(ctx, rpcmeta.IdempotencyKey)
	if key == "" || !slices.Contains(unaryMutations, info.FullMethod) {
		return handler(ctx, req)
	}
	fingerprint := rpcmeta.Fingerprint(req.(proto.Message))
	c, first, err := m.begin(ctx, key)
	if err != nil {
		return nil, err
	}
	if !first {
		return c.response, c.check(key, fingerprint)
	}
	defer m.finish(key, c)
	resp, err := handler(ctx, req)
	if err == nil {
		c.fingerprint, c.response = fingerprint, resp
	}
	return resp, err
}

// Stream is a grpc.StreamServerInterceptor. It acts on uploads.
func (m *Memory) Stream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	key := rpcmeta.Get(stream.Context(), rpcmeta.IdempotencyKey)
	if key == "" || !info.IsClientStream || info.IsServerStream {
		return handler(server, stream)
	}
	c, first, err := m.begin(stream.Context(), key)
	if err != nil {
		return err
	}
	// The sum only shows a caller its own mistake, so a quick one does.
	u := &upload{ServerStream: stream, sum: xxhash.New()}
	if !first {
		return u.replay(key, c)
	}
	defer m.finish(key, c)
	switch err = handler(server, u); {
	case err == nil && u.ended:
		c.fingerprint, c.response, c.request = u.sum.Sum(nil), u.response, u.request
	case info.FullMethod == airlockv1.ProcessService_SendInput_FullMethodName && u.bytes > 0 && !apierr.Refused(err):
		// A file can be written again, but input would arrive twice.
		c.err = apierr.WrongState.New("the call with the idempotency key %q broke off; the process's input_bytes says how much it took, so send the rest with a new key", key)
	}
	return err
}

// upload fingerprints a stream by its first message's fields and all its data,
// however that is cut up.
type upload struct {
	grpc.ServerStream
	sum      hash.Hash
	bytes    int
	ended    bool
	request  proto.Message
	response any
}

func (u *upload) RecvMsg(m any) error {
	err := u.ServerStream.RecvMsg(m)
	if u.ended = errors.Is(err, io.EOF); err != nil {
		return err
	}
	if u.request == nil {
		head := proto.Clone(m.(proto.Message)).ProtoReflect()
		head.Clear(head.Descriptor().Fields().ByName("data"))
		u.sum.Write(rpcmeta.Fingerprint(head.Interface()))
		u.request = head.New().Interface()
	}
	n, _ := u.sum.Write(m.(interface{ GetData() []byte }).GetData())
	u.bytes += n
	return nil
}

func (u *upload) SendMsg(m any) error {
	u.response = m
	return u.ServerStream.SendMsg(m)
}

func (u *upload) replay(key string, c *call) error {
	for c.request != nil && !u.ended {
		if err := u.RecvMsg(proto.Clone(c.request)); err != nil && !u.ended {
			return err
		}
	}
	if err := c.check(key, u.sum.Sum(nil)); err != nil {
		return err
	}
	return u.SendMsg(c.response)
}
