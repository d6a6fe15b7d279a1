package main

import (
	"os"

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

// makeRaw passes every key on, Ctrl-C too, if standard input is a terminal.
func makeRaw() (restore func()) {
	fd := int(os.Stdin.Fd())
	before, err := term.MakeRaw(fd)
	if err != nil {
		return func() {}
	}
	return func() { _ = term.Restore(fd, before) }
}
