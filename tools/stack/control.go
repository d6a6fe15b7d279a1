package stack

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/unixsock"
)

// A caller sends one line to the control socket, and gets one answer when what
// it asked for has come about: the word below, or else what went wrong.
const (
	askReady    = "ready?"
	answerReady = "ready"
	askDown     = "down!"
	askForce    = "down now!"
	answerDown  = "down"
)

// askSupervisor reports whether a supervisor was there to ask, and its answer.
func askSupervisor(ctx context.Context, dir, question string) (running bool, err error) {
	conn, err := unixsock.Dial(ctx, home.ControlSocket(dir))
	if err != nil {
		return false, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if _, err := io.WriteString(conn, question+"\n"); err != nil {
		return false, err
	}
	answer, err := io.ReadAll(conn)
	if string(answer) == map[string]string{askReady: answerReady, askDown: answerDown, askForce: answerDown}[question] {
		return true, nil
	}
	if len(answer) > 0 {
		return true, errors.New(string(answer))
	}
	return true, errors.Join(errors.New("the supervisor did not answer; try again"), err)
}

// control serves the socket.
type control struct {
	listener    net.Listener
	path        string
	stop, force func()

	ready, ended chan struct{}
	// outcome is set once ended is closed.
	outcome error
	callers sync.WaitGroup
}

func listenControl(dir string, stop, force func()) (*control, error) {
	c := &control{path: home.ControlSocket(dir), stop: stop, force: force, ready: make(chan struct{}), ended: make(chan struct{})}
	if err := os.Remove(c.path); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	var err error
	if c.listener, err = unixsock.Listen(c.path); err != nil {
		return nil, err
	}
	if err := errors.Join(os.Chmod(c.path, 0o600), giveToInvoker(c.path)); err != nil {
		return nil, err
	}
	c.callers.Go(func() {
		for {
			conn, err := c.listener.Accept()
			if err != nil {
				return
			}
			c.callers.Go(func() { c.serve(conn) })
		}
	})
	return c, nil
}

func (c *control) serve(conn net.Conn) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(5 * time.Second))
	question, _ := bufio.NewReader(io.LimitReader(conn, 64)).ReadString('\n')
	var answer string
	switch question = strings.TrimSpace(question); question {
	case askReady:
		select {
		case <-c.ready:
			answer = answerReady
		case <-c.ended:
			answer = "the stack stopped as it was starting"
		}
	case askDown, askForce:
		if question == askForce {
			c.force()
		}
		c.stop()
		<-c.ended
		if answer = answerDown; c.outcome != nil {
			answer = c.outcome.Error()
		}
	}
	_ = conn.SetDeadline(time.Time{})
	_, _ = io.WriteString(conn, answer)
}

// finish answers those who wait. If VMs may be left, so is the socket, which
// tells the next `airlock down` to look for them.
func (c *control) finish(cleanup error, release func()) {
	c.listener.Close()
	if cleanup == nil {
		_ = os.Remove(c.path)
	}
	release()
	c.outcome = cleanup
	close(c.ended)
	c.callers.Wait()
}
