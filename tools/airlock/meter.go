package main

import (
	"fmt"
	"os"
	"time"

	"github.com/docker/go-units"
)

// meter counts what is written to it, and shows that if standard error is a terminal.
type meter struct {
	visible      bool
	bytes        float64
	start, shown time.Time
}

func startMeter() *meter { return &meter{visible: isTerminal(os.Stderr), start: time.Now()} }

func (m *meter) Write(p []byte) (int, error) {
	if m.bytes += float64(len(p)); time.Since(m.shown) > 100*time.Millisecond {
		m.show("")
	}
	return len(p), nil
}

func (m *meter) stop() { m.show("\n") }

func (m *meter) show(end string) {
	if m.shown = time.Now(); m.visible && m.bytes > 0 {
		fmt.Fprintf(os.Stderr, "\r\x1b[Kcopied %s (%s/s)%s", units.BytesSize(m.bytes), units.BytesSize(m.bytes/time.Since(m.start).Seconds()), end)
	}
}
