package testenv

import (
	"errors"
	"slices"

	"github.com/prometheus/procfs"

	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/view"
)

// ViewServer finds the view server that a process has started for the machines in a folder.
func ViewServer(parent int, machines string) (*confine.Process, error) {
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	// Each folder of machines has a block of users of its own.
	block := confine.UserBlock(machines) / confine.UsersPerBlock
	for _, p := range all {
		stat, _ := p.Stat() // A process that has just ended is not the one.
		status, _ := p.NewStatus()
		args, _ := p.CmdLine()
		ours := stat.PPID == parent && int(status.UIDs[0])/confine.UsersPerBlock == block
		if ours && slices.Equal(args, []string{view.ServerName}) {
			return confine.Find(p.PID)
		}
	}
	return nil, errors.New("there is no view server")
}

// ViewServer finds that of the stack's present worker.
func (s *Stack) ViewServer() (*confine.Process, error) {
	worker, err := s.Service("worker")
	if err != nil {
		return nil, err
	}
	return ViewServer(worker.PID(), s.MachinesDir())
}
