package rawtext

import (
	"fmt"
	"strings"

	"github.com/airlock/airlock/pkg/limits"
)

// DecodeEnv decodes a set of variables, and checks that Linux can pass it on.
func DecodeEnv(env map[string]string) (map[string]string, error) {
	decoded, total := make(map[string]string, len(env)), 0
	for k, v := range env {
		name, err := Decode(k)
		if err != nil || name == "" || strings.Contains(name, "=") {
			return nil, fmt.Errorf("%q is not a variable's name: it must not be empty or hold '=' or NUL", k)
		}
		if decoded[name], err = Decode(v); err != nil {
			return nil, fmt.Errorf("the variable %q %w", name, err)
		}
		size := len(name) + 1 + len(decoded[name])
		if size > limits.ArgumentBytes {
			return nil, fmt.Errorf("the variable %q takes %d bytes, and Linux allows %d; put it in a file", name, size, limits.ArgumentBytes)
		}
		total += size
	}
	if total > limits.EnvBytes {
		return nil, fmt.Errorf("the variables take %d bytes, and %d are allowed; put the large ones in files", total, limits.EnvBytes)
	}
	return decoded, nil
}
