package machine

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// ConsoleBytes is how much of a console's end is kept.
const ConsoleBytes = 16 << 10

var haltWords = regexp.MustCompile(`reboot: (Power down|Power off not available|System halted)|end Kernel panic`)

// console keeps the end of what a VMM writes. It goes through a named pipe,
// which a flood cannot grow and a later worker can open again.
type console struct {
	pipe   *os.File
	halted chan struct{}
	ended  chan struct{}

	mu   sync.Mutex
	tail []byte
}

// newConsole returns the console and the VMM's end of it. That end can read
// too, so that the VMM never meets a broken pipe while no worker is there.
func newConsole(dir string) (*console, *os.File, error) {
	path := filepath.Join(dir, "console")
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return nil, nil, err
	}
	vmmEnd, err := openVMMEnd(dir)
	if err != nil {
		return nil, nil, err
	}
	c, err := openConsole(dir)
	return c, vmmEnd, err
}

func openVMMEnd(dir string) (*os.File, error) {
	return os.OpenFile(filepath.Join(dir, "console"), os.O_RDWR|unix.O_NONBLOCK, 0)
}

// holdConsole keeps the pipe from ending with its VMM. Like releaseConsole, it needs the turn.
func (m *Machine) holdConsole() (err error) {
	if m.heldConsole == nil {
		m.heldConsole, err = openVMMEnd(m.spec.Dir)
	}
	return err
}

func (m *Machine) releaseConsole() {
	if m.heldConsole != nil {
		m.heldConsole.Close()
		m.heldConsole = nil
	}
}

func openConsole(dir string) (*console, error) {
	pipe, err := os.OpenFile(filepath.Join(dir, "console"), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	c := &console{pipe: pipe, halted: make(chan struct{}, 1), ended: make(chan struct{})}
	go c.read()
	return c, nil
}

func (c *console) read() {
	defer close(c.ended)
	buf := make([]byte, ConsoleBytes)
	for {
		n, err := c.pipe.Read(buf)
		if err != nil {
			return
		}
		if c.add(buf[:n]) {
			select {
			case c.halted <- struct{}{}:
			default:
			}
		}
		// A serial port writes byte by byte. Pausing bounds what a flood costs us.
		time.Sleep(5 * time.Millisecond)
	}
}

// add reports whether data says that the guest has halted.
func (c *console) add(data []byte) bool {
	const overlap = 32 // The words may straddle two reads.
	c.mu.Lock()
	defer c.mu.Unlock()
	from := max(0, len(c.tail)-overlap)
	c.tail = append(c.tail, data...)
	halted := haltWords.Match(c.tail[from:])
	c.tail = c.tail[max(0, len(c.tail)-ConsoleBytes):]
	return halted
}

// drain waits for the last words of a VMM that has ended.
func (c *console) drain() {
	select {
	case <-c.ended:
	case <-time.After(time.Second): // A child forked just now may hold the pipe.
	}
}

func (c *console) text() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return strings.NewReplacer("\r", "", "\x00", "?").Replace(strings.ToValidUTF8(string(c.tail), "?"))
}
