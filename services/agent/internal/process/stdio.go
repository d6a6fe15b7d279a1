package process

import (
	"errors"
	"os"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/services/agent/internal/account"
)

// stdio is both ends of a process's three streams.
type stdio struct {
	// child holds descriptors 0, 1 and 2.
	child []*os.File
	// outputs are indexed by output.Stream. Their pumps close them.
	outputs []*os.File
	input   *input
	// terminal is the master side, if there is one. It is also outputs[0].
	terminal *os.File
	// slave is held until the process has ended. Programs close their streams just
	// before they exit, and the master's closing then would hang them up.
	slave *os.File
}

// newStdio gives the child's ends to its user, who could not otherwise open
// /dev/stdout and its kin.
func newStdio(opts options, owner account.Account) (*stdio, error) {
	s := &stdio{input: newInput()}
	open := s.openPipes
	if opts.terminal != nil {
		open = s.openTerminal
	}
	if err := open(opts, int(owner.UID)); err != nil {
		s.closeChildEnds()
		s.closeOwnEnds()
		return nil, err
	}
	return s, nil
}

func (s *stdio) openPipes(opts options, uid int) error {
	if opts.openStdin || opts.input != nil {
		own, err := s.addPipe(0, uid)
		if err != nil {
			return err
		}
		s.input.file = own
	} else {
		null, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		s.child = append(s.child, os.NewFile(uintptr(null), os.DevNull))
	}
	for range 2 {
		own, err := s.addPipe(1, uid)
		if err != nil {
			return err
		}
		s.outputs = append(s.outputs, own)
	}
	return nil
}

// addPipe gives the child one end of a new pipe, and returns the other.
func (s *stdio) addPipe(childEnd, uid int) (*os.File, error) {
	var ends [2]int
	err := unix.Pipe2(ends[:], unix.O_CLOEXEC)
	if err != nil {
		return nil, err
	}
	s.child = append(s.child, os.NewFile(uintptr(ends[childEnd]), "pipe"))
	if uid != 0 {
		err = unix.Fchown(ends[childEnd], uid, -1)
	}
	return pollable(ends[1-childEnd], err)
}

// pollable wraps fd so that waiting on it takes no thread and can be interrupted.
func pollable(fd int, err error) (*os.File, error) {
	if err = errors.Join(err, unix.SetNonblock(fd, true)); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "stdio"), nil
}

func (s *stdio) openTerminal(opts options, uid int) error {
	master, slave, err := pty.Open()
	if err != nil {
		return err
	}
	defer master.Close()
	s.slave = slave
	// Erasing must take back a whole character.
	modes, err := unix.IoctlGetTermios(int(slave.Fd()), unix.TCGETS)
	if err != nil {
		return err
	}
	modes.Iflag |= unix.IUTF8
	if err := errors.Join(unix.IoctlSetTermios(int(slave.Fd()), unix.TCSETS, modes), slave.Chown(uid, -1)); err != nil {
		return err
	}
	fd, err := unix.FcntlInt(master.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	if s.terminal, err = pollable(fd, nil); err != nil {
		return err
	}
	s.outputs = []*os.File{s.terminal}
	s.input.file, s.input.terminal = s.terminal, true
	return s.resize(opts.terminal)
}

func (s *stdio) resize(size *airlockv1.TerminalSize) (err error) {
	raw, err := s.terminal.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) {
		err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Col: uint16(size.GetColumns()), Row: uint16(size.GetRows())})
	})
	return errors.Join(closed, err)
}

func (s *stdio) childFDs() []uintptr {
	if s.slave != nil {
		return []uintptr{s.slave.Fd(), s.slave.Fd(), s.slave.Fd()}
	}
	return []uintptr{s.child[0].Fd(), s.child[1].Fd(), s.child[2].Fd()}
}

func (s *stdio) closeChildEnds() {
	for _, f := range s.child {
		f.Close()
	}
	s.child = nil
}

func (s *stdio) closeOwnEnds() {
	s.slave.Close()
	s.input.end()
	for _, f := range s.outputs {
		f.Close()
	}
}
