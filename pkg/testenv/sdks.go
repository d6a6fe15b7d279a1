package testenv

import (
	"context"
	"fmt"
	"os/exec"
)

// InstallSDKs installs the built wheel and npm tarball where scripts in dir find them.
// The wheel's one dependency is among the pinned Python packages.
func InstallSDKs(ctx context.Context, dir string) error {
	bin, err := Bin()
	if err != nil {
		return err
	}
	const script = `
		"$0/python/bin/pip" install --quiet --no-index --no-deps --target . "$0"/sdk/*.whl
		npm install --silent --offline --no-audit --prefix . --cache .npm "$0"/sdk/*.tgz`
	cmd := exec.CommandContext(ctx, "sh", "-ec", script, bin)
	cmd.Dir = dir
	if said, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("installing the SDKs, which `make test-setup` builds: %w\n%s", err, said)
	}
	return nil
}
