package vmmtest

import (
	"context"
	"errors"
	"math"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/layerv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/layer"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/objects"
	"github.com/airlock/airlock/pkg/snapshot"
	"github.com/airlock/airlock/pkg/testenv"
)

// storeAndForget gives a saved machine whose chunks are in a store, and not on the host.
func (s *suite) storeAndForget(t *testing.T, saved string) *snapshot.Space {
	dir := t.TempDir()
	check(t, objects.InitFolder(dir))
	space := snapshot.Private(must(objects.Open(t.Context(), dir))(t), "store", "key", make([]byte, 32))
	layers := s.host.Layers()
	parts := map[string][]*layerv1.Part{}
	for _, pin := range layer.PinsIn(saved) {
		check(t, layers.Merge(t.Context(), pin, space))
		parts[pin] = must(layers.Table(pin))(t).Parts
		must(layers.Upload(t.Context(), space, parts[pin][0].File, nil))(t)
		check(t, os.Remove(pin))
	}
	layers.Sweep()
	for pin, stored := range parts {
		check(t, layers.FromChunks(pin, stored...))
	}
	return space
}

func (s *suite) lazyRestore(t *testing.T) {
	m := s.restore(t, s.origin)
	const sums = "md5sum /dev/shm/data /root/data"
	expected := sh(t, m, fill+"/dev/shm/data; "+fill+"/root/data; "+sums+"; sync; "+dropCaches)
	saved := t.TempDir()
	save(t, m, saved)
	check(t, m.Destroy())
	space := s.storeAndForget(t, saved)

	var down atomic.Bool
	s.host.FillLimit = 0
	defer func() { s.host.FillLimit = math.MaxInt64 }()
	hw := s.hw
	hw.Source = func(ctx context.Context, keyID string) (*snapshot.Space, error) {
		if down.Load() {
			return nil, errors.New("the store is down")
		}
		return layer.From(space)(ctx, keyID)
	}
	restore := func() *machine.Machine {
		m := must(s.host.Restore(bounded(t), hw, saved, false))(t)
		t.Cleanup(func() { check(t, m.Destroy()) })
		return m
	}
	patient, doomed := restore(), restore()
	down.Store(true)
	answer := make(chan string, 2)
	for _, m := range []*machine.Machine{patient, doomed} {
		go func() {
			out, _ := m.Exec(bounded(t), &airlockv1.ExecRequest{Command: sums})
			answer <- strings.TrimSpace(out)
		}()
	}
	// Two guests that fault on one page make one request, so either may be the one that is seen to wait.
	for ctx := bounded(t); !waitsForStore(patient) && !waitsForStore(doomed); {
		if !daemon.Sleep(ctx, 50*time.Millisecond) {
			t.Fatal("no stall was seen")
		}
	}
	check(t, doomed.Destroy())
	down.Store(false)
	if got := <-answer + <-answer; got != expected {
		t.Errorf("after the stall got %q, want %q", got, expected)
	}
}

func waitsForStore(m *machine.Machine) bool {
	stall := m.Stall()
	return stall != nil && stall.Why == "the store is down"
}

func (s *suite) serverDeath(t *testing.T) {
	m := s.restore(t, s.origin)
	expected := sh(t, m, fill+"/root/data; sync; md5sum /root/data")
	go func() {
		_, _ = m.Exec(bounded(t), &airlockv1.ExecRequest{Command: "while :; do " + fill + "/root/more; sync; done"})
	}()
	sh(t, m, "until [ -s /root/more ]; do sleep 0.1; done")
	server := must(testenv.ViewServer(os.Getpid(), filepath.Dir(m.Spec().Dir)))(t)
	check(t, unix.Kill(server.PID(), unix.SIGKILL))
	awaitEnd(t, m)
	if !strings.Contains(m.Reason(), "view server") {
		t.Errorf("the reason %q does not name the view server", m.Reason())
	}
	booted := must(s.host.BootSaved(bounded(t), s.hw, must(s.kit.Boot(t.TempDir()))(t), m.Spec().Dir))(t)
	defer func() { check(t, booted.Destroy()) }()
	check(t, booted.Configure(bounded(t), machine.Identity{Hostname: "again"}))
	want(t, booted, "md5sum /root/data", expected)
}
