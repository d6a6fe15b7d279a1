package process

import (
	"errors"
	"os"
	"os/signal"
	"sync"

	"golang.org/x/sys/unix"
)

// reaper is the only waiter for children. As init we inherit every orphan, and
// a second waiter would race with this one for statuses.
type reaper struct {
	mu      sync.Mutex
	waiting map[int]chan unix.WaitStatus
	// While forks are under way, early keeps the statuses that nobody has asked
	// for, since a child can end before its fork returns.
	forks int
	early map[int]unix.WaitStatus
}

func newReaper() *reaper {
	r := &reaper{waiting: map[int]chan unix.WaitStatus{}, early: map[int]unix.WaitStatus{}}
	ended := make(chan os.Signal, 1)
	signal.Notify(ended, unix.SIGCHLD)
	go func() {
		for range ended {
			for r.reapOne() {
			}
		}
	}()
	return r
}

func (r *reaper) reapOne() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	var status unix.WaitStatus
	pid, err := unix.Wait4(-1, &status, unix.WNOHANG|unix.WALL, nil)
	if pid <= 0 {
		return errors.Is(err, unix.EINTR)
	}
	if waiter, ok := r.waiting[pid]; ok {
		delete(r.waiting, pid)
		waiter <- status
	} else if r.forks > 0 {
		r.early[pid] = status
	}
	return true
}

// start calls fork, and returns the child's number and where its status will come.
func (r *reaper) start(fork func() (int, error)) (int, <-chan unix.WaitStatus, error) {
	r.mu.Lock()
	r.forks++
	r.mu.Unlock()

	pid, err := fork()

	r.mu.Lock()
	defer r.mu.Unlock()
	exited := make(chan unix.WaitStatus, 1)
	if status, ok := r.early[pid]; ok {
		exited <- status
	} else if err == nil {
		r.waiting[pid] = exited
	}
	if r.forks--; r.forks == 0 {
		clear(r.early)
	}
	return pid, exited, err
}
