// Package settings reads Airlock's environment variables. docs/settings.md
// describes them.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/docker/go-units"
)

// Home is AIRLOCK_HOME, absolute and with its links resolved.
func Home() (string, error) { return Folder("AIRLOCK_HOME", "/var/lib/airlock") }

// Cache is AIRLOCK_CACHE, likewise.
func Cache() (string, error) { return Folder("AIRLOCK_CACHE", "/var/cache/airlock") }

// Listen is AIRLOCK_LISTEN.
func Listen() string { return cmp.Or(os.Getenv("AIRLOCK_LISTEN"), "127.0.0.1:7700") }

// Folder reads a setting that names a folder, which need not exist yet. Every
// spelling of one folder gives the same path.
func Folder(name, fallback string) (string, error) {
	path, err := filepath.Abs(cmp.Or(os.Getenv(name), fallback))
	if err == nil {
		path, err = resolve(path)
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w", name, err)
	}
	return path, nil
}

func resolve(path string) (string, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return resolved, err
	}
	parent, err := resolve(filepath.Dir(path))
	return filepath.Join(parent, filepath.Base(path)), err
}

// Required reads a setting that has no default.
func Required(name string) (string, error) {
	if value := os.Getenv(name); value != "" {
		return value, nil
	}
	return "", fmt.Errorf("%s is not set; `airlock up` runs the services with all that they need, and docs/settings.md describes them", name)
}

// Secret reads a setting, or else the file that the setting NAME_FILE names.
func Secret(name string) (string, error) {
	path := os.Getenv(name + "_FILE")
	if value := os.Getenv(name); value != "" || path == "" {
		return value, nil
	}
	data, err := os.ReadFile(path)
	if err != nil {
		return "", fmt.Errorf("%s_FILE: %w", name, err)
	}
	return strings.TrimSpace(strings.TrimPrefix(string(data), "\uFEFF")), nil
}

// Flag reads a setting that is on or off.
func Flag(name string, fallback bool) (bool, error) {
	text := strings.TrimSpace(os.Getenv(name))
	if text == "" {
		return fallback, nil
	}
	on, err := strconv.ParseBool(strings.ToLower(text))
	if err != nil {
		return false, fmt.Errorf("%s=%s: want true or false", name, text)
	}
	return on, nil
}

// Count reads a setting that is a positive number.
func Count(name string, fallback int32) (int32, error) {
	text := os.Getenv(name)
	if text == "" {
		return fallback, nil
	}
	n, err := strconv.ParseInt(text, 10, 32)
	if err != nil || n < 1 {
		return 0, fmt.Errorf("%s=%s: want a whole number above zero", name, text)
	}
	return int32(n), nil
}

// Duration reads a setting that is a time above zero.
func Duration(name string, fallback time.Duration) (time.Duration, error) {
	text := strings.TrimSpace(os.Getenv(name))
	if text == "" {
		return fallback, nil
	}
	d, err := time.ParseDuration(text)
	if err != nil || d <= 0 {
		return 0, fmt.Errorf("%s=%s: want a time above zero, such as 30m or 24h", name, text)
	}
	return d, nil
}

// MiB reads a setting that is a size.
func MiB(name string, fallback int32) (int32, error) {
	text := os.Getenv(name)
	if text == "" {
		return fallback, nil
	}
	n, err := ParseMiB(text)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", name, err)
	}
	return n, nil
}

// ParseMiB reads a size such as 512M, 1.5G or 2GiB, in powers of two. A bare
// number is refused, since bytes, MiB and GiB are all likely meanings.
func ParseMiB(text string) (int32, error) {
	text = strings.TrimSpace(text)
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		return 0, fmt.Errorf("the size %q needs a unit, as in 512M or 2G", text)
	}
	bytes, err := units.RAMInBytes(text)
	switch {
	case err != nil:
		return 0, fmt.Errorf("%q is not a size; write one like 512M or 2G", text)
	case bytes < 1<<20 || bytes>>20 > math.MaxInt32:
		return 0, fmt.Errorf("the size %q is out of range; write one like 512M or 2G", text)
	}
	return int32(bytes >> 20), nil
}
