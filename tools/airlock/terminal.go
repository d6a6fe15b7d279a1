package main

import (
	"os"
	"sync"

	"golang.org/x/term"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

func terminalSize() *airlockv1.TerminalSize {
	for _, f := range []*os.File{os.Stdout, os.Stdin} {
		if columns, rows, err := term.GetSize(int(f.Fd())); err == nil && columns > 0 && rows > 0 {
			return &airlockv1.TerminalSize{Columns: int32(columns), Rows: int32(rows)}
		}
	}
	return &airlockv1.TerminalSize{Columns: 80, Rows: 24}
}

// rawMode passes every key on, Ctrl-C too, if standard input is a terminal.
type rawMode struct {
	mu     sync.Mutex
	before *term.State
	left   bool
}

func (r *rawMode) enter() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.left {
		r.before, _ = term.MakeRaw(int(os.Stdin.Fd()))
	}
}

func (r *rawMode) leave() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.left = true; r.before != nil {
		_ = term.Restore(int(os.Stdin.Fd()), r.before)
	}
}
