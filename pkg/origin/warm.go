package origin

import (
	"context"
	"crypto/rand"
	"fmt"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/machine"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

// Preload has a guest read what most sandboxes start with, so that its clones share that
// memory and wait for no disk. An image need have none of these, but it must have its user.
// No profile is run, since all clones would share what it starts or writes.
func Preload(ctx context.Context, m *machine.Machine) error {
	const programs = "/bin/true; ls /; cat /etc/passwd /etc/profile; bash -c :; python3 -c pass"
	_, err := m.Try(ctx, &airlockv1.ExecRequest{Command: programs, Timeout: durationpb.New(answerPatience), MaxOutputBytes: new(int32)})
	return err
}

// Warm takes a fresh clone through a claim and a first command, then pauses it.
// The real ones then fault in no pages, and under emulation translate no code.
func Warm(ctx context.Context, m *machine.Machine) error {
	// With its template's variables, a claim that adds none leaves the guest nothing to write.
	manifest, err := In(m.Spec().Dir).Manifest()
	if err != nil {
		return err
	}
	return WarmWith(ctx, m, manifest.TemplateEnv)
}

// WarmWith is Warm for a clone that has no origin's manifest to take its variables from.
func WarmWith(ctx context.Context, m *machine.Machine, env map[string]string) error {
	placeholder := placeholder
	placeholder.Env = env
	if err := m.Configure(ctx, placeholder); err != nil {
		return err
	}
	for _, req := range []*airlockv1.ExecRequest{{Command: "echo"}, {Argv: []string{"true"}}} {
		req.SandboxId, req.MaxOutputBytes = placeholder.Hostname, new(int32(1))
		if _, err := m.Try(metadata.AppendToOutgoingContext(ctx, rpcmeta.IdempotencyKey, rand.Text()), req); err != nil {
			return fmt.Errorf("warm the guest: %w", err)
		}
	}
	if err := m.Configure(ctx, placeholder); err != nil {
		return err
	}
	return m.Pause(ctx)
}
