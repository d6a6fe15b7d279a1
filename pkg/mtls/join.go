package mtls

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/settings"
)

const tokenPrefix = "airlock_join_"

// Token turns a short-lived identity into one line.
func Token(file []byte) string { return tokenPrefix + base64.RawURLEncoding.EncodeToString(file) }

// ParseToken undoes Token.
func ParseToken(token string) (*Identity, error) {
	text, prefixed := strings.CutPrefix(strings.Join(strings.Fields(token), ""), tokenPrefix)
	file, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || !prefixed {
		return nil, errors.New("this is not a join token, or not a whole one")
	}
	id, err := Parse(file)
	if err != nil {
		return nil, errors.New("this join token is cut short or damaged")
	}
	return id, id.checkExpiry()
}

var errExpired = errors.New("it has expired")

func (id *Identity) checkExpiry() error {
	if end := id.leaf().NotAfter; time.Now().After(end) {
		return fmt.Errorf("%w, at %s", errExpired, end.Format(time.RFC3339))
	}
	return nil
}

// Read reads an identity that is still valid.
func Read(path string) (*Identity, error) {
	file, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	id, err := Parse(file)
	if err == nil {
		err = id.checkExpiry()
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return id, nil
}

// Lacking reports whether Read failed for want of an identity, which joining gives.
func Lacking(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, errExpired) }

// FromEnv reads the identity at AIRLOCK_IDENTITY_FILE, and renews it until ctx ends.
// Lacking one, it joins with a token; an egress gateway waits for its worker to.
func FromEnv(ctx context.Context, role Role) (*Identity, error) {
	path, err1 := settings.Required("AIRLOCK_IDENTITY_FILE")
	schedulers, err2 := settings.Required("AIRLOCK_SCHEDULER_ADDRESS")
	if err := errors.Join(err1, err2); err != nil {
		return nil, err
	}
	id, err := Read(path)
	if Lacking(err) && role == Egress {
		slog.Info("waiting for the worker to write an identity", "file", path)
		for Lacking(err) && daemon.Sleep(ctx, 100*time.Millisecond) {
			id, err = Read(path)
		}
	} else if Lacking(err) {
		id, err = join(ctx, path, schedulers, role, err)
	}
	if err != nil {
		return nil, err
	}
	if id.Role() != role {
		return nil, fmt.Errorf("%s is the identity of a %s, and this is a %s", path, id.Role(), role)
	}
	go id.KeepFresh(ctx, func(ctx context.Context) ([]byte, error) {
		file, err := id.Request(ctx, schedulers, role)
		if err != nil {
			return nil, err
		}
		if err := atomicfile.Write(path, file, 0o600); err != nil {
			slog.Error("the renewed identity was not stored, so a restart may need a join token", "error", err)
		}
		return file, nil
	})
	return id, nil
}

func join(ctx context.Context, path, schedulers string, role Role, lack error) (*Identity, error) {
	token, err := joinToken(ctx)
	if err != nil {
		return nil, err
	}
	if token == "" {
		return nil, fmt.Errorf("this service has no identity (%w); set AIRLOCK_JOIN_TOKEN to what `airlockd token %s NAME` prints", lack, role)
	}
	visitor, err := ParseToken(token)
	if err == nil && visitor.Role() != role {
		err = fmt.Errorf("it is for a %s, and this is a %s", visitor.Role(), role)
	}
	if err != nil {
		return nil, fmt.Errorf("AIRLOCK_JOIN_TOKEN: %w", err)
	}
	file, err := visitor.Request(ctx, schedulers, role)
	if err == nil {
		err = errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), atomicfile.Write(path, file, 0o600))
	}
	if err != nil {
		return nil, fmt.Errorf("join the fleet: %w", err)
	}
	slog.Info("joined the fleet", "name", visitor.Name())
	return Parse(file)
}
