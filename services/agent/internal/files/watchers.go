package files

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const (
	// A watcher holds up to maxHeldBytes of events, and all of them together maxAllHeldBytes.
	maxHeldBytes    = 1 << 20
	maxAllHeldBytes = 8 << 20
	// eventBytes is about what an event takes in memory, beside its path.
	eventBytes = 128
	// maxPollBytes also keeps an answer to fewer events than the worker lets through.
	maxPollBytes = 128 << 10
	// maxPollReads bounds what a poll does to catch up with the kernel.
	maxPollReads = 256
	// A watcher is removed after watcherLife without a poll, or endedLife after its watch has ended.
	watcherLife = time.Hour
	endedLife   = time.Minute
)

var errLost = apierr.LimitReached.New("changes were lost, since they were read too slowly; watch again")

// polledWatch holds a watch's events until they are asked for.
type polledWatch struct {
	watch  *watcher
	expiry *time.Timer
	// allBytes is what all of the sandbox's watchers hold.
	allBytes *atomic.Int64

	mu     sync.Mutex
	buf    []byte
	events []*airlockv1.FileEvent
	bytes  int
	// end is io.EOF for a watch that has ended in good order.
	end error
}

// CreateWatcher implements airlockv1.FileServiceServer.
func (s *Service) CreateWatcher(_ context.Context, req *airlockv1.CreateWatcherRequest) (*airlockv1.Watcher, error) {
	p := &polledWatch{allBytes: &s.heldBytes, buf: make([]byte, readBytes)}
	var err error
	if p.watch, err = s.startWatch(req, req.Recursive, p.hold); err != nil {
		return nil, err
	}
	id := rand.Text()
	p.expiry = time.AfterFunc(watcherLife, func() { s.removeWatcher(id) })
	s.watchers.Store(id, p)
	go p.follow()
	return &airlockv1.Watcher{Id: id, Folder: p.watch.only == ""}, nil
}

// GetWatcherEvents implements airlockv1.FileServiceServer.
func (s *Service) GetWatcherEvents(
	_ context.Context, req *airlockv1.GetWatcherEventsRequest,
) (*airlockv1.GetWatcherEventsResponse, error) {
	found, ok := s.watchers.Load(req.WatcherId)
	if !ok {
		return nil, errNoWatcher
	}
	p := found.(*polledWatch)
	// The kernel has queued the events of every change that has been answered.
	for range maxPollReads {
		if more, _ := p.read(); !more {
			break
		}
	}
	return p.take()
}

var errNoWatcher = apierr.NoProcess.New("the sandbox has no such watcher; it may have ended, so watch again")

// DeleteWatcher implements airlockv1.FileServiceServer.
func (s *Service) DeleteWatcher(_ context.Context, req *airlockv1.DeleteWatcherRequest) (*emptypb.Empty, error) {
	if !s.removeWatcher(req.WatcherId) {
		return nil, errNoWatcher
	}
	return &emptypb.Empty{}, nil
}

func (s *Service) removeWatcher(id string) bool {
	found, ok := s.watchers.LoadAndDelete(id)
	if !ok {
		return false
	}
	p := found.(*polledWatch)
	p.mu.Lock()
	p.expiry.Stop()
	p.allBytes.Add(-int64(p.bytes))
	p.end, p.events, p.bytes = io.EOF, nil, 0
	p.mu.Unlock()
	// Closing waits for follow, which may want the lock.
	p.watch.close()
	return true
}

// follow reads events as they come, so that new folders are watched at once.
func (p *polledWatch) follow() {
	conn, err := p.watch.inotify.SyscallConn()
	if err != nil {
		return
	}
	// It fails only once the watcher has been removed.
	_ = conn.Read(func(uintptr) bool {
		for {
			if more, ended := p.read(); !more {
				return ended
			}
		}
	})
}

// read takes in one batch of events, and never waits.
func (p *polledWatch) read() (more, ended bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.end != nil {
		return false, true
	}
	n, err := unix.Read(p.watch.fd, p.buf)
	if errors.Is(err, unix.EAGAIN) {
		return false, false
	}
	if err == nil {
		err = p.watch.handleAll(p.buf[:n])
	}
	if err != nil {
		p.end = err
	}
	if err != nil && len(p.events) == 0 {
		p.expiry.Reset(endedLife)
	}
	return err == nil, err != nil
}

// hold needs p.mu.
func (p *polledWatch) hold(event *airlockv1.FileEvent) error {
	cost := costOf(event)
	full := p.bytes+cost > maxHeldBytes || p.allBytes.Load()+int64(cost) > maxAllHeldBytes
	if full || event.Type == airlockv1.FileEvent_OVERFLOW {
		return errLost
	}
	p.events = append(p.events, event)
	p.bytes += cost
	p.allBytes.Add(int64(cost))
	return nil
}

func costOf(event *airlockv1.FileEvent) int { return len(event.Path) + eventBytes }

// take gives the events that came before a failure, and only then the failure.
func (p *polledWatch) take() (*airlockv1.GetWatcherEventsResponse, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	endedWell := errors.Is(p.end, io.EOF)
	if p.end == nil {
		p.expiry.Reset(watcherLife)
	} else if len(p.events) == 0 && !endedWell {
		return nil, explain(p.watch.path, p.end)
	}
	resp := &airlockv1.GetWatcherEventsResponse{Path: p.watch.started().Path}
	taken := 0
	for len(p.events) > 0 && taken < maxPollBytes {
		taken += costOf(p.events[0])
		resp.Events = append(resp.Events, p.events[0])
		p.events[0] = nil
		p.events = p.events[1:]
	}
	p.bytes -= taken
	p.allBytes.Add(-int64(taken))
	resp.More = len(p.events) > 0
	resp.Ended = endedWell && !resp.More
	if p.end != nil {
		p.expiry.Reset(endedLife)
	}
	return resp, nil
}
