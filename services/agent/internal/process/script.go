package process

import (
	"os"
	"path"
	"regexp"
	"slices"

	"golang.org/x/sys/unix"
)

// Linux passes no argument over limits.ArgumentBytes, so a shell reads longer text from a file in memory.
const (
	// readScript takes the text's place. The file is the descriptor after the three streams.
	readScript = ". /proc/self/fd/3"
	// closeScript starts the file, on the text's own first line, so that line numbers stay as they were.
	closeScript = "exec 3<&-; "
)

var (
	shells = []string{"bash", "sh", "dash", "ash"}
	// shellFlags are short flags that take no value.
	shellFlags = regexp.MustCompile(`^-[ceilux]+$`)
	textFlag   = regexp.MustCompile(`^-.*c`)
)

// takesShellText reports whether the argument after these is text for a shell to run.
func takesShellText(before []string) bool {
	if len(before) < 2 || !slices.Contains(shells, path.Base(before[0])) {
		return false
	}
	flags := before[1:]
	if flags[len(flags)-1] == "--" {
		flags = flags[:len(flags)-1]
	}
	for _, flag := range flags {
		if !shellFlags.MatchString(flag) {
			return false
		}
	}
	return slices.ContainsFunc(flags, textFlag.MatchString)
}

// openScript needs no room on the disk, and leaves nothing behind.
func openScript(text string) (*os.File, error) {
	fd, err := unix.MemfdCreate("script", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "script")
	if _, err := file.WriteString(closeScript + text); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}
