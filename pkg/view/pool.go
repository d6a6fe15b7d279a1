package view

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
)

// Pool is the servers of one host: this process's own, and those of earlier ones that VMs still use.
type Pool struct {
	dir    string
	layers layer.Dir
	uid    int
	supply Supplier

	mu      sync.Mutex
	servers map[string]*Server
	own     *Server
}

// Supplier answers what a request waits for, and reports whether that is now here.
type Supplier func(*layerv1.Want) bool

// OpenPool connects to the servers that earlier processes left in dir. New ones run as uid.
func OpenPool(dir string, layers layer.Dir, uid int, supply Supplier) (*Pool, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	found, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	p := &Pool{dir: dir, layers: layers, uid: uid, supply: supply, servers: map[string]*Server{}}
	for _, f := range found {
		unmount(filepath.Join(dir, f.Name()))
		if p.servers[f.Name()], err = connect(filepath.Join(dir, f.Name()), supply); err != nil {
			return nil, err
		}
	}
	return p, nil
}

// Own gives the server for new machines. It is started if there is none, or if it has died.
func (p *Pool) Own() (*Server, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.own != nil && !p.own.Ended() {
		return p.own, nil
	}
	dir := filepath.Join(p.dir, strings.ToLower(rand.Text()[:8]))
	if err := launch(dir, p.layers, p.uid); err != nil {
		unmount(dir)
		return nil, errors.Join(fmt.Errorf("start the view server: %w", err), os.RemoveAll(dir))
	}
	s, err := connect(dir, p.supply)
	if err != nil {
		return nil, err
	}
	p.own = s
	p.servers[s.Name()] = s
	return s, nil
}

// Find gives the server with a name, or nil if it had ended before.
func (p *Pool) Find(name string) *Server {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.servers[name]
}

// Close leaves the servers to their VMs.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.servers {
		unmount(s.dir)
		s.stop()
		<-s.stopped
	}
}

// Clear is Close for when no VM is left. It waits for the servers to end.
func (p *Pool) Clear() error {
	const patience = 30 * time.Second
	defer p.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.servers {
		unmount(s.dir)
		select {
		case <-s.Done():
		case <-time.After(patience):
			return fmt.Errorf("the view server in %s did not end within %s; something still has one of its files open", s.dir, patience)
		}
	}
	return os.RemoveAll(p.dir)
}
