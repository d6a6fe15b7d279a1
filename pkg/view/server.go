package view

import (
	"context"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
)

// server knows which machine has which views.
type server struct {
	layerv1.UnimplementedViewServiceServer
	layers *layer.Reader
	waits  *waits
	// resized has the kernel forget what it knows of a file's size.
	resized func(node uint64)

	mu       sync.RWMutex
	machines map[string]*client
	byName   map[string]*view
	byNode   map[uint64]*view
	lastNode uint64
}

// client is a machine that has views.
type client struct {
	name  string
	uid   uint32
	views []*view
	// gone is closed when it is detached.
	gone chan struct{}
}

// view is one file.
type view struct {
	name string
	node uint64
	// size only grows.
	size atomic.Int64
	// owner is the user who may write to it. A shared view has none.
	owner uint32
	// users is guarded by server.mu.
	users int
	reads firstReads

	// mu is held for each request, so that none is under way while the layer is replaced.
	mu    sync.RWMutex
	layer content
}

// content is what a view shows: a layer, or a drive.
type content interface {
	io.ReaderAt
	io.WriterAt
	Discard(offset, length int64) error
	Size() int64
	Close()
}

func newServer(layers *layer.Reader) *server {
	return &server{
		layers: layers, waits: newWaits(), lastNode: fuse.FUSE_ROOT_ID,
		machines: map[string]*client{}, byName: map[string]*view{}, byNode: map[uint64]*view{},
	}
}

// replace takes nil to close the view.
func (v *view) replace(with content) {
	v.mu.Lock()
	before := v.layer
	v.layer = with
	v.mu.Unlock()
	if before != nil {
		go before.Close() // It may have to wait while another's table is read.
	}
}

func (s *server) Attach(_ context.Context, req *layerv1.AttachRequest) (*emptypb.Empty, error) {
	// Opened first, so that no request waits while a large table is read.
	own, shared := map[string]content{}, map[string]content{}
	if err := s.open(req, own, shared); err != nil {
		for _, opened := range slices.AppendSeq(slices.Collect(maps.Values(own)), maps.Values(shared)) {
			opened.Close()
		}
		return nil, err
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.machines[req.Machine]
	if c == nil {
		c = &client{name: req.Machine, uid: req.Uid, gone: make(chan struct{})}
		s.machines[req.Machine] = c
	}
	before := c.views
	c.views = nil
	for name, l := range own {
		c.views = append(c.views, s.show(name, l, req.Uid))
	}
	for id, l := range shared {
		c.views = append(c.views, s.show(id, l, 0))
	}
	s.hide(before)
	return &emptypb.Empty{}, nil
}

// open fills in a machine's own views and those that it shares, by their names.
func (s *server) open(req *layerv1.AttachRequest, own, shared map[string]content) error {
	top, err := s.layers.Open(req.Top, true)
	if err != nil {
		return err
	}
	own[req.Machine] = top
	for _, asked := range req.Drives {
		d, err := openDrive(s.layers, asked)
		if err != nil {
			return err
		}
		own[asked.View] = d
	}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(req.Shared))) {
		l, err := s.layers.Open(id, false)
		if err != nil {
			return err
		}
		shared[id] = l
	}
	return nil
}

// show needs s.mu, and takes over the layer.
func (s *server) show(name string, l content, owner uint32) *view {
	v := s.byName[name]
	if v == nil {
		s.lastNode++
		v = &view{name: name, node: s.lastNode, owner: owner}
		s.byName[name] = v
		s.byNode[v.node] = v
	}
	v.users++
	v.replace(l)
	if before := v.size.Swap(l.Size()); before != 0 && before != l.Size() {
		s.resized(v.node)
	}
	return v
}

// hide needs s.mu.
func (s *server) hide(views []*view) {
	for _, v := range views {
		if v.users--; v.users == 0 {
			delete(s.byName, v.name)
			delete(s.byNode, v.node)
			v.replace(nil)
		}
	}
}

func (s *server) Detach(_ context.Context, req *layerv1.DetachRequest) (*emptypb.Empty, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.machines[req.Machine]; c != nil {
		delete(s.machines, req.Machine)
		s.hide(c.views)
		close(c.gone)
	}
	return &emptypb.Empty{}, nil
}

func (s *server) GetFirstReads(_ context.Context, req *layerv1.GetFirstReadsRequest) (*layerv1.GetFirstReadsResponse, error) {
	resp := new(layerv1.GetFirstReadsResponse)
	if v := s.named(req.View); v != nil {
		resp.Windows = v.reads.list()
	}
	return resp, nil
}

func (s *server) named(name string) *view {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.byName[name]
}

func (s *server) numbered(node uint64) *view {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.byNode[node]
}

// asker finds the machine that a request is for. KVM and the worker read on a guest's
// behalf as root, and for them any machine that has the view will do.
func (s *server) asker(v *view, uid uint32) *client {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, c := range s.machines {
		if (c.uid == uid || uid == 0) && slices.Contains(c.views, v) {
			return c
		}
	}
	return nil
}
