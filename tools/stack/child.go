package stack

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/home"
)

const (
	// A service that keeps dying is restarted ever more slowly, up to maxBackoff.
	minBackoff = 50 * time.Millisecond
	maxBackoff = 5 * time.Second
	// stopPatience is how long a service gets between its signal and SIGKILL.
	stopPatience = 30 * time.Second
)

// child is a process that is kept running.
type child struct {
	name    string
	cmd     confine.Command
	log     *os.File
	pidFile string
	// hangs, if set, reports whether the process has stopped answering.
	hangs func(context.Context) bool
}

// keepRunning starts cmd, and starts it again whenever it ends or, if that is set, hangs.
// It gets stopSignal when the stack stops, and also if the supervisor dies.
func (p *plan) keepRunning(
	name string, cmd confine.Command, stopSignal syscall.Signal, hangs func(context.Context) bool,
) error {
	log, err := openLog(home.LogFile(p.dir, name))
	if err != nil {
		return err
	}
	p.undo = append(p.undo, func() { log.Close() })
	cmd.ParentDeath = stopSignal
	cmd.Files = append([]*os.File{nil, log, log}, cmd.Files[min(3, len(cmd.Files)):]...)
	c := &child{name: name, cmd: cmd, log: log, pidFile: filepath.Join(p.runDir(), name+".pid"), hangs: hangs}
	process, err := c.start()
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		c.watch(ctx, process, p.exits)
	}()
	p.undo = append(p.undo, func() {
		stop()
		<-stopped
	})
	return nil
}

func (c *child) start() (*confine.Process, error) {
	process, err := confine.Start(c.cmd)
	if err == nil {
		_ = os.WriteFile(c.pidFile, fmt.Appendln(nil, process.PID()), 0o600) // Only for people and tests.
	}
	return process, err
}

func (c *child) watch(ctx context.Context, process *confine.Process, exits chan<- error) {
	for backoff := minBackoff; ; backoff = min(2*backoff, maxBackoff) {
		started := time.Now()
		if !c.outlives(ctx, process) {
			return
		}
		if time.Since(started) > maxBackoff {
			backoff = minBackoff
		}
		slog.Warn("a service ended, and will be restarted", "service", c.name, "how", process.Wait())
		select {
		case exits <- fmt.Errorf("%s ended as it was starting; %s ends:\n%s", c.name, c.log.Name(), lastLines(c.log)):
		default:
		}
		if !daemon.Sleep(ctx, backoff) {
			return
		}
		if next, err := c.start(); err != nil {
			slog.Error("a service was not restarted", "service", c.name, "error", err)
		} else {
			process = next
		}
	}
}

// outlives waits for the process to end, and reports whether ctx is still live.
func (c *child) outlives(ctx context.Context, process *confine.Process) bool {
	for {
		select {
		case <-process.Done():
			return true
		case <-time.After(10 * time.Second):
			rotateLog(c.log)
			if c.hangs != nil && c.hangs(ctx) {
				slog.Warn("a service does not answer, and is killed", "service", c.name)
				process.Kill()
			}
		case <-ctx.Done():
			process.Signal(c.cmd.ParentDeath)
			defer time.AfterFunc(stopPatience, process.Kill).Stop()
			<-process.Done()
			return false
		}
	}
}
