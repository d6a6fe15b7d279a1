package machine

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/layer"
)

const (
	// serverFile names the view server of a machine.
	serverFile = "server"
	// sharedPrefix starts the names of the pins of a machine's read-only views.
	sharedPrefix = "shared-"
)

func (m *Machine) path(name string) string { return filepath.Join(m.spec.Dir, name) }

// joinServer comes before any view, so that whoever removes the machine knows where its views are.
func (m *Machine) joinServer() error {
	server, err := m.host.views.Own()
	if err != nil {
		return err
	}
	m.replace(&vmmRun{server: server})
	return m.noteServer()
}

func (m *Machine) noteServer() error {
	return os.WriteFile(m.path(serverFile), []byte(m.server().Name()), 0o600)
}

func (m *Machine) sharedPin(id string) string { return m.path(sharedPrefix + id + layer.PinSuffix) }

// share gives the file that a VMM is to open for a read-only disk or memory: a plain
// file as it is, or for a pin the view that the next showLayers provides.
func (m *Machine) share(path string) (string, error) {
	if !strings.HasSuffix(path, layer.PinSuffix) {
		return path, nil
	}
	id, err := layer.ID(path)
	if err != nil {
		return "", err
	}
	if err := layer.Repin(m.sharedPin(id), path); err != nil {
		return "", err
	}
	return m.server().Path(id), nil
}

// showLayers makes the machine's views agree with its pins.
func (m *Machine) showLayers(ctx context.Context) error {
	if m.server() == nil {
		return nil
	}
	if m.life.Err() != nil {
		return context.Cause(m.life) // Its views have been taken away for good.
	}
	top, err := layer.ID(m.path(DiskPin))
	if err != nil {
		return err
	}
	drives, err := m.drives()
	if err != nil {
		return err
	}
	req := &layerv1.AttachRequest{Machine: m.name, Uid: uint32(m.spec.UID), Top: top, Drives: drives}
	for _, pin := range layer.PinsIn(m.spec.Dir) {
		if name, shared := strings.CutPrefix(filepath.Base(pin), sharedPrefix); shared {
			req.Shared = append(req.Shared, strings.TrimSuffix(name, layer.PinSuffix))
		}
	}
	return m.server().Attach(ctx, req)
}

// FirstReads lists the windows that were read first of a read-only disk or of memory, given its pin.
func (m *Machine) FirstReads(ctx context.Context, pin string) []int64 {
	id, err := layer.ID(pin)
	if err != nil || m.server() == nil {
		return nil
	}
	return m.server().FirstReads(ctx, id)
}

// FirstReadsOf is FirstReads for DiskPin or MemoryPin. Memory that is a plain file has none.
func (m *Machine) FirstReadsOf(ctx context.Context, name string) []int64 {
	if earlier := m.memoryReads.Load(); name == MemoryPin && earlier != nil {
		return *earlier
	}
	if name == MemoryPin {
		return m.FirstReads(ctx, m.path(mappedPin))
	}
	if m.server() == nil {
		return nil
	}
	return m.server().FirstReads(ctx, m.name)
}
