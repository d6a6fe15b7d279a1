// Package step carries out the steps of a Dockerfile, in a sandbox that exists for
// nothing else. Each works on an overlay of the template and the steps before it, so
// its upper folder is exactly what it changed.
package step

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/agentv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guest"
)

// failed is the status of a step that failed, other than by its own command's exit.
const failed = 125

// Main does what the arguments say, and returns the status to exit with.
func Main(args []string) int {
	status, err := dispatch(args)
	if err != nil {
		fmt.Fprintln(os.Stderr, apierr.Message(err))
		return failed
	}
	return status
}

func dispatch(args []string) (int, error) {
	// A step ends every other process of its machine, so it must never run on a host.
	self, err1 := os.Stat("/proc/self/exe")
	init, err2 := os.Stat(guest.AgentPath)
	if errors.Join(err1, err2) != nil || !os.SameFile(self, init) || len(args) != 2 {
		return 0, errors.New("airlock-agent only runs inside a sandbox; start one with `airlock run`")
	}
	data, err := os.ReadFile(args[1])
	s := new(agentv1.Step)
	if err = errors.Join(err, proto.Unmarshal(data, s)); err != nil {
		return 0, err
	}
	unix.Umask(0o022)
	if err := mountDisks(); err != nil {
		return 0, err
	}
	return carryOut(s)
}

func carryOut(s *agentv1.Step) (int, error) {
	switch action := s.Action.(type) {
	case *agentv1.Step_Run_:
		return run(action.Run)
	case *agentv1.Step_Copy_:
		return 0, copyIn(action.Copy)
	case *agentv1.Step_MakeFolder_:
		return 0, change(func() error { return makeFolder(action.MakeFolder) })
	}
	var err error
	out := newArchive(os.Stdout)
	switch action := s.Action.(type) {
	case *agentv1.Step_Pack_:
		err = look(func() error { return out.addMatches(action.Pack.Patterns) })
	case *agentv1.Step_PackCache:
		err = out.addTree(cacheDir(action.PackCache), "0/cache")
	case *agentv1.Step_Export_:
		err = export(out, action.Export)
	default:
		err = errors.New("this agent does not know the step")
	}
	return 0, errors.Join(err, out.close())
}

func export(out *archive, what agentv1.Step_Export) error {
	switch what {
	case agentv1.Step_LAYER:
		return out.addUpper(layerDir, "")
	case agentv1.Step_WRITES:
		if entries, _ := os.ReadDir(diskDir + "/docker"); len(entries) > 0 {
			fmt.Fprintln(os.Stderr, "Docker's images, containers and volumes are left out; only a template with the snapshot's memory has them")
		}
		// Without the mounts below it.
		if err := mount("/", mergedDir, "", unix.MS_BIND, ""); err != nil {
			return err
		}
		return errors.Join(out.addUpper(diskDir+"/upper", mergedDir), unix.Unmount(mergedDir, unix.MNT_DETACH))
	default:
		return out.addUpper(upperDir(countSteps()), "")
	}
}
