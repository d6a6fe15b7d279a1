package guestkit

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/image"
	"github.com/airlock/airlock/pkg/vmm/firecracker"
)

// release makes a folder with programs that only say their version.
func release(t *testing.T, dir, version string) string {
	t.Helper()
	for _, name := range []string{"firecracker", "jailer"} {
		script := fmt.Appendf(nil, "#!/bin/sh\necho Firecracker v%s\n", version)
		if err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, name), script, 0o755)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func emptyHost(t *testing.T) Config {
	t.Setenv("PATH", t.TempDir())
	return Config{Cache: image.Cache{Dir: filepath.Join(t.TempDir(), "a [cache]"), Progress: io.Discard}}
}

func TestAnOldFirecrackerIsNamedAndPassedOver(t *testing.T) {
	c := emptyHost(t)
	onPath := os.Getenv("PATH")
	for version, good := range map[string]bool{"1.7.0": false, "1.14.1": false, "1.14.2": true, "1.17.0-dev": true} {
		release(t, onPath, version)
		_, err := c.newDriver(t.Context(), "firecracker", false)
		if good != (err == nil) || !good && !strings.Contains(err.Error(), onPath+" is "+version) {
			t.Errorf("%s gave %v", version, err)
		}
	}
	c.FirecrackerDir = release(t, t.TempDir(), "1.13.0")
	release(t, onPath, "1.15.0")
	if found, passedOver := c.findFirecracker(t.Context()); found.Dir() != onPath || passedOver == nil {
		t.Errorf("found %v, and passed over %v", found.Info(), passedOver)
	}
}

func TestAnUpgradeInPlaceKeepsEachEarlierMinorVersion(t *testing.T) {
	c := emptyHost(t)
	c.FirecrackerDir = t.TempDir()
	for _, step := range [][2]string{
		{"1.14.2", "[]"}, {"1.14.4", "[]"}, {"1.15.1", "[1.14.4]"}, {"1.16.1", "[1.15.1 1.14.4]"}, {"1.15.1", "[1.16.1 1.14.4]"},
	} {
		release(t, c.FirecrackerDir, step[0])
		driver, err := c.newDriver(t.Context(), "firecracker", false)
		if err != nil {
			t.Fatal(err)
		}
		kit := &Kit{config: c, Driver: driver}
		if err := kit.HoldVersions(t.Context()); err != nil {
			t.Fatal(err)
		}
		var others []string
		for _, d := range kit.Others {
			others = append(others, d.Info().Version)
		}
		if got := fmt.Sprint(others); got != step[1] {
			t.Errorf("beside %s it holds %s, want %s", step[0], got, step[1])
		}
		if dir := kit.Driver.(*firecracker.Driver).Dir(); dir == c.FirecrackerDir {
			t.Errorf("it runs the programs in %s, which may be replaced", dir)
		}
	}

	c.FirecrackerDir = ""
	if err := (&Kit{config: c}).installFirecracker(t.Context()); err != nil {
		t.Fatalf("with no download: %v", err)
	}
	if driver, err := c.newDriver(t.Context(), "firecracker", false); err != nil || driver.Info().Version != "1.16.1" {
		t.Errorf("with no download it has %v, %v", driver, err)
	}
}
