package stack

import (
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
)

// maxLogBytes is the size at which a log moves to NAME.1, replacing the last.
const maxLogBytes = 16 << 20

// openLog opens a file that services write to directly, so that they need no
// supervisor to drain a pipe.
func openLog(path string) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	log, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	rotateLog(log)
	return log, nil
}

func rotateLog(log *os.File) {
	if info, err := log.Stat(); err != nil || info.Size() < maxLogBytes {
		return
	}
	err := os.WriteFile(log.Name()+".1", readTail(log, maxLogBytes), 0o600)
	if err = errors.Join(err, log.Truncate(0)); err != nil {
		slog.Warn("a log was not rotated", "error", err)
	}
}

func readTail(log *os.File, n int64) []byte {
	info, err := log.Stat()
	if err != nil {
		return nil
	}
	data, _ := io.ReadAll(io.NewSectionReader(log, max(0, info.Size()-n), n))
	return data
}

// lastLines is the end of a log, for an error message.
func lastLines(log *os.File) string {
	lines := strings.Split(strings.TrimSpace(string(readTail(log, 4<<10))), "\n")
	return "  " + strings.Join(lines[max(0, len(lines)-8):], "\n  ")
}
