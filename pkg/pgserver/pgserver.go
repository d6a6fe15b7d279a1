// Package pgserver finds the PostgreSQL server that is installed on this machine.
package pgserver

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Find returns the folder with the server's programs: those of the given
// major version, or the newest for "".
func Find(ctx context.Context, major string) (string, error) {
	programs, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	version := func(path string) int {
		n, _ := strconv.Atoi(filepath.Base(filepath.Dir(filepath.Dir(path))))
		return n
	}
	slices.SortFunc(programs, func(a, b string) int { return version(b) - version(a) })
	if path, err := exec.LookPath("initdb"); err == nil {
		if path, err = filepath.EvalSymlinks(path); err == nil {
			programs = append(programs, path)
		}
	}
	for _, initdb := range programs {
		dir := filepath.Dir(initdb)
		out, err := exec.CommandContext(ctx, filepath.Join(dir, "postgres"), "--version").Output()
		if err == nil && (major == "" || strings.Contains(string(out), ") "+major+".")) {
			return dir, nil
		}
	}
	if major != "" {
		return "", fmt.Errorf("this home's database was made by PostgreSQL %s; install the package postgresql-%[1]s", major)
	}
	return "", errors.New("the PostgreSQL server is not installed")
}
