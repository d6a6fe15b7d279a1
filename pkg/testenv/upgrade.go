package testenv

import (
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/airlock/airlock/pkg/mtls"
)

const programsSetting = "AIRLOCK_TEST_BIN="

// Programs is a setting that makes NewStack and NewFleet run the programs in a folder, such as a release's.
func Programs(bin string) string { return programsSetting + bin }

// UsePrograms makes later commands, and Up, run the programs in a folder. What runs already is left alone.
func (s *Stack) UsePrograms(bin string) { s.bin = bin }

// Upgrade stops a service as systemd would, and starts it from the programs in a folder.
func (p *Part) Upgrade(bin string) error {
	p.Stop(syscall.SIGTERM)
	p.cmd.Path = filepath.Join(bin, "airlockd")
	return p.Start()
}

// AddBuilder starts builder-NAME.
func (f *Fleet) AddBuilder(name string) error {
	token, err := f.Authority.Token(mtls.Builder, name, time.Hour)
	if err != nil {
		return err
	}
	dir := f.path("builds-" + name)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	return f.add(mtls.Builder, name, "", "AIRLOCK_JOIN_TOKEN="+token, "AIRLOCK_BUILDER_DIR="+dir)
}
