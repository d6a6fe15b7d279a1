package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
)

// provideEgressIdentity joins on behalf of the egress gateway, which then renews
// its identity by itself.
func provideEgressIdentity(ctx context.Context, own *mtls.Identity, c environment) {
	for ; ctx.Err() == nil; daemon.Sleep(ctx, 5*time.Second) {
		if stored, err := mtls.Read(c.egressIdentity); err == nil && stored.Matches(own) {
			continue
		}
		file, err := own.Request(ctx, c.schedulers, mtls.Egress)
		if err == nil {
			err = giveFile(c.egressIdentity, file)
		}
		if err != nil && ctx.Err() == nil {
			slog.Warn("the egress gateway has no identity yet", "error", err)
		}
	}
}

// giveFile writes a file for the owner of its folder. That user could swap any
// name there, so the owner is set through the descriptor.
func giveFile(path string, data []byte) error {
	var dir unix.Stat_t
	if err := unix.Stat(filepath.Dir(path), &dir); err != nil {
		return fmt.Errorf("AIRLOCK_EGRESS_IDENTITY_FILE: its folder: %w", err)
	}
	f, err := os.CreateTemp(filepath.Dir(path), ".identity")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	_, err = f.Write(data)
	if err := errors.Join(err, f.Chown(int(dir.Uid), int(dir.Gid)), f.Sync(), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}
