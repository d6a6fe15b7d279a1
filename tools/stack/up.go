// Package stack runs the whole of Airlock on one machine: the very processes
// that a cluster runs, with a private Postgres and an embedded NATS server.
package stack

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"

	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/settings"
)

// SuperviseCommand is the airlockd command that calls SuperviseDetached.
const SuperviseCommand = "supervise"

// Prepare fills the cache, with visible progress.
func Prepare(ctx context.Context) error {
	if err := requirePrerequisites(ctx); err != nil {
		return err
	}
	config, err := guestkit.FromEnv(os.Stderr)
	if err != nil {
		return err
	}
	config.Reconsider = true
	kit, err := guestkit.Prepare(ctx, config)
	if err == nil {
		fmt.Fprintln(os.Stderr, "VMM:", kit.Why)
	}
	return err
}

// Up starts the stack. With detach it returns once sandboxes can be created, and
// otherwise it supervises until ctx ends.
func Up(ctx context.Context, detach bool) error {
	dir, err := settings.Home()
	if err != nil {
		return err
	}
	running, err := askSupervisor(ctx, dir, askReady)
	if running && err == nil {
		return announce(dir, "Airlock is already up")
	}
	if running {
		return err
	}
	if err := becomeRoot(); err != nil {
		return err
	}
	if err := claimHome(dir); err != nil {
		return err
	}
	if err := Prepare(ctx); err != nil {
		return err
	}
	fmt.Fprintln(os.Stderr, "Starting the stack in", dir)
	if !detach {
		return supervise(ctx, dir, func() { _ = announce(dir, "Airlock is up (Ctrl-C stops it)") })
	}
	if err := startDetached(ctx, dir); err != nil {
		return err
	}
	return announce(dir, "Airlock is up")
}

func announce(dir, what string) error {
	access, err := home.ReadAccess(dir)
	if err == nil {
		fmt.Fprintf(os.Stderr, "%s at %s\n", what, access.URL)
	}
	return err
}

// startDetached starts a supervisor and waits for its word, which comes through
// a pipe: "ready", or why it failed.
func startDetached(ctx context.Context, dir string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	log, err := openLog(home.LogFile(dir, "supervisor"))
	if err != nil {
		return err
	}
	defer log.Close()
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer r.Close()
	cmd := exec.CommandContext(context.WithoutCancel(ctx), self, SuperviseCommand)
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = log, log, []*os.File{w}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	err = cmd.Start()
	w.Close()
	if err != nil {
		return err
	}
	// Only an interruption during the start takes the supervisor down with us.
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Signal(syscall.SIGTERM) })()
	word, err := io.ReadAll(r)
	switch {
	case string(word) == answerReady:
		return nil
	case len(word) > 0:
		return errors.New(string(word))
	default:
		return errors.Join(fmt.Errorf("the supervisor ended; see %s", log.Name()), err)
	}
}

// SuperviseDetached is the other end of startDetached.
func SuperviseDetached(ctx context.Context) error {
	const wordFD = 3
	syscall.CloseOnExec(wordFD)
	word := os.NewFile(wordFD, "word")
	say := func(text string) {
		_, _ = word.WriteString(text) // Only the first is heard.
		word.Close()
	}
	dir, err := settings.Home()
	if err == nil {
		err = supervise(ctx, dir, func() { say(answerReady) })
	}
	if err != nil {
		say(err.Error())
	}
	return err
}
