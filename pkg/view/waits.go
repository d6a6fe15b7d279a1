package view

import (
	"errors"
	"sync"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
)

// retryInterval is how often a request that waits is tried again, and the worker reminded of it.
const retryInterval = time.Second

// waits joins the requests that need a chunk with the worker that fetches it.
type waits struct {
	// wants drops what does not fit, since each is sent again.
	wants chan *layerv1.Want

	mu       sync.Mutex
	arrivals map[layer.ChunkID]*arrival
}

type arrival struct {
	came    chan struct{}
	waiting int
}

func newWaits() *waits {
	return &waits{wants: make(chan *layerv1.Want, maxReadsAhead), arrivals: map[layer.ChunkID]*arrival{}}
}

// wait returns when another try is due. A chunk of no pages stands for room on the host's disk.
func (w *waits) wait(c *client, chunk layer.Chunk, waited time.Duration) {
	want := &layerv1.Want{Machine: c.name, WaitedMillis: waited.Milliseconds()}
	if chunk.Pages > 0 {
		want.ChunkId, want.KeyId, want.Pages = chunk.ID[:], chunk.KeyID, int32(chunk.Pages)
	}
	w.mu.Lock()
	a := w.arrivals[chunk.ID]
	if a == nil {
		a = &arrival{came: make(chan struct{})}
		w.arrivals[chunk.ID] = a
	}
	a.waiting++
	w.mu.Unlock()
	select {
	case w.wants <- want:
	default:
	}
	select {
	case <-a.came:
	case <-c.gone:
	case <-time.After(retryInterval):
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if a.waiting--; a.waiting == 0 && w.arrivals[chunk.ID] == a {
		delete(w.arrivals, chunk.ID)
	}
}

func (w *waits) arrived(id layer.ChunkID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if a := w.arrivals[id]; a != nil {
		close(a.came)
		delete(w.arrivals, id)
	}
}

func (s *server) Supply(stream grpc.BidiStreamingServer[layerv1.SupplyRequest, layerv1.Want]) error {
	go func() {
		for {
			a, err := stream.Recv()
			if err != nil || len(a.ChunkId) != len(layer.ChunkID{}) {
				return
			}
			s.waits.arrived(layer.ChunkID(a.ChunkId))
		}
	}()
	for {
		select {
		case want := <-s.waits.wants:
			if err := stream.Send(want); err != nil {
				return err
			}
		case <-stream.Context().Done():
			return nil
		}
	}
}

// do runs a request on a view's layer. One that lacks a chunk, or room on the host's disk, waits until its
// machine is detached: an error would reach the guest's filesystem, and could damage it.
func (s *server) do(v *view, uid uint32, request func(content) error) fuse.Status {
	var began time.Time
	for {
		err := v.try(request)
		if err == nil {
			return fuse.OK
		}
		var chunk layer.Chunk
		if missing, ok := errors.AsType[*layer.MissingError](err); ok {
			chunk = missing.Chunk
		} else if !errors.Is(err, unix.ENOSPC) && !errors.Is(err, unix.EDQUOT) {
			return statusOf(err)
		}
		c := s.asker(v, uid)
		if c == nil {
			return fuse.EIO
		}
		if began.IsZero() {
			began = time.Now()
		}
		s.waits.wait(c, chunk, time.Since(began))
	}
}

func (v *view) try(request func(content) error) error {
	v.mu.RLock()
	defer v.mu.RUnlock()
	if v.layer == nil {
		return unix.EIO
	}
	return request(v.layer)
}

func statusOf(err error) fuse.Status {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return fuse.Status(errno)
	}
	return fuse.EIO
}
