package origin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/shape"
)

// placeholder takes the same paths through the agent as a sandbox's identity.
var placeholder = machine.Identity{Hostname: strings.Repeat("0", 20), Epoch: 1, Env: map[string]string{"LANG": "C.UTF-8"}}

// make boots a guest, has it load what most sandboxes will use, and saves it.
func (s *Store) make(ctx context.Context, dir string, sh shape.Shape, hw machine.Hardware) (err error) {
	m, err := s.host.Boot(ctx, hw, s.kernel)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Destroy()) }()
	if err := m.Configure(ctx, placeholder); err != nil {
		return err
	}
	// With nothing left to write back, clones do not all write the same blocks.
	if _, err := m.Exec(ctx, &airlockv1.ExecRequest{Command: "/bin/true; python3 -c pass; sync"}); err != nil {
		return fmt.Errorf("warm the guest: %w", err)
	}
	if err := m.VM().Pause(ctx); err != nil {
		return err
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return atomicfile.MakeDir(dir, func(dir string) error {
		if _, err := m.Save(ctx, dir); err != nil {
			return err
		}
		return atomicfile.WriteJSON(filepath.Join(dir, manifestFile), manifest{Format: manifestFormat, Shape: sh}, 0o400)
	})
}

// Warm takes a fresh clone through a claim and a first command, then pauses it.
// The real ones then fault in no pages, and under emulation translate no code.
func Warm(ctx context.Context, m *machine.Machine) error {
	if err := m.Configure(ctx, placeholder); err != nil {
		return err
	}
	for _, req := range []*airlockv1.ExecRequest{{Command: "echo"}, {Argv: []string{"true"}}} {
		req.SandboxId = placeholder.Hostname
		if _, err := m.Exec(metadata.AppendToOutgoingContext(ctx, rpcmeta.IdempotencyKey, rand.Text()), req); err != nil {
			return fmt.Errorf("warm the guest: %w", err)
		}
	}
	if err := m.Configure(ctx, placeholder); err != nil {
		return err
	}
	return m.VM().Pause(ctx)
}
