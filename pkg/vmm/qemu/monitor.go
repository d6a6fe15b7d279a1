package qemu

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/unixsock"
)

// maxMessageBytes bounds what a compromised QEMU can make us hold.
const maxMessageBytes = 64 << 10

// monitor speaks QMP. After a failed or abandoned call it connects anew. QEMU
// may still answer the old call then, so each carries a random id.
type monitor struct {
	path string

	mu    sync.Mutex
	conn  net.Conn
	lines *bufio.Scanner
}

type message struct {
	ID     string
	Return json.RawMessage
	Error  *struct{ Desc string }
}

func (m *monitor) call(ctx context.Context, command string, args, result any) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	err := ctx.Err()
	if err == nil && m.conn == nil {
		err = m.connect(ctx)
	}
	if err == nil {
		err = m.exchange(ctx, command, args, result)
	}
	if err != nil {
		m.disconnect()
		return fmt.Errorf("QEMU %s: %w", command, err)
	}
	return nil
}

func (m *monitor) connect(ctx context.Context) (err error) {
	if m.conn, err = unixsock.Dial(ctx, m.path); err != nil {
		return err
	}
	m.lines = bufio.NewScanner(m.conn)
	m.lines.Buffer(nil, maxMessageBytes)
	return m.exchange(ctx, "qmp_capabilities", nil, nil)
}

func (m *monitor) exchange(ctx context.Context, command string, args, result any) error {
	conn := m.conn
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer func() {
		if !stop() {
			m.conn = nil
		}
	}()
	id := rand.Text()
	request := map[string]any{"execute": command, "id": id}
	if args != nil {
		request["arguments"] = args
	}
	err := json.NewEncoder(conn).Encode(request)
	if err == nil {
		err = readAnswer(m.lines, id, result)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

// readAnswer skips the greeting, events and answers to other calls.
func readAnswer(lines *bufio.Scanner, id string, result any) error {
	for lines.Scan() {
		var msg message
		switch err := json.Unmarshal(lines.Bytes(), &msg); {
		case err != nil:
			return err
		case msg.ID != id:
		case msg.Error != nil:
			return fmt.Errorf("refused: %s", msg.Error.Desc)
		case result != nil:
			return json.Unmarshal(msg.Return, result)
		default:
			return nil
		}
	}
	return cmp.Or(lines.Err(), errors.New("the monitor closed"))
}

func (m *monitor) disconnect() {
	if m.conn != nil {
		m.conn.Close()
		m.conn = nil
	}
}

func (m *monitor) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.disconnect()
}

func (m *monitor) status(ctx context.Context) (string, error) {
	var result struct{ Status string }
	err := m.call(ctx, "query-status", nil, &result)
	return result.Status, err
}

// load reads a device state. QEMU exits if it cannot.
func (m *monitor) load(ctx context.Context, uri string) error {
	if err := m.call(ctx, "migrate-incoming", map[string]string{"uri": uri}, nil); err != nil {
		return err
	}
	for {
		if status, err := m.status(ctx); err != nil || status != "inmigrate" {
			return err
		}
		time.Sleep(time.Millisecond)
	}
}
