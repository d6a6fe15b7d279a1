// Package layer keeps disks and memory on a worker as layers that share what they have in common.
//
// A layer starts as a top, which takes writes: a sparse file and a map of its pages, over
// the layer below. Putting a new top over it seals it. A sealed layer is then merged:
// its pages become chunks, and a table of chunks replaces it and all that was below.
// Its content never changes once it is sealed, whatever its form.
//
// A pin is a hard link that keeps a layer, so removing a folder releases what it held.
// Store makes, merges and removes layers. Reader reads them, in the view server too.
package layer

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/sparse"
)

// The files of a layer.
const (
	// pinFile has the format and the layer's id. All pins are links to it.
	pinFile  = "pin"
	dataFile = "data"
	mapFile  = "map"
	// belowFile is a pin of the layer below. With none, zeros are below.
	belowFile = "below"
	// tableFile replaces the three above once the layer is merged.
	tableFile = "table"
)

// PinSuffix ends the name of a pin that stands where a plain file might.
const PinSuffix = ".layer"

// format is that of a layer's folder, and of the chunks beside it.
const format = 1

const page = sparse.PageSize

var idForm = regexp.MustCompile(`^[a-z2-7]{26}$`)

// Dir is the folder that holds a worker's layers and chunks.
type Dir string

func (d Dir) layers() string { return filepath.Join(string(d), "layers") }
func (d Dir) chunks() string { return filepath.Join(string(d), "chunks") }

func (d Dir) file(id, name string) string { return filepath.Join(d.layers(), id, name) }

func pinContent(id string) []byte { return fmt.Appendf(nil, "%d %s\n", format, id) }

// ID says which layer a pin keeps.
func ID(pin string) (string, error) {
	content, err := os.ReadFile(pin)
	if err != nil {
		return "", err
	}
	_, id, _ := strings.Cut(strings.TrimSpace(string(content)), " ")
	if !idForm.MatchString(id) || !bytes.Equal(content, pinContent(id)) {
		return "", fmt.Errorf("%s is damaged, or is of a later release", pin)
	}
	return id, nil
}

// below gives "" for a layer that has zeros below it.
func (d Dir) below(id string) (string, error) {
	below, err := ID(d.file(id, belowFile))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return below, err
}

// Repin makes the pin at path keep what another pin does, in one step.
func Repin(path, other string) error {
	next := path + ".new"
	os.Remove(next)
	if err := os.Link(other, next); err != nil {
		return err
	}
	defer os.Remove(next)
	// Renaming over a file would make ext4 write it out, which a paused guest would wait for.
	if unix.Renameat2(unix.AT_FDCWD, next, unix.AT_FDCWD, path, unix.RENAME_EXCHANGE) == nil {
		return nil
	}
	return os.Rename(next, path)
}

// PinsIn lists the pins in a folder, which may have gone.
func PinsIn(dir string) (pins []string) {
	found, _ := os.ReadDir(dir)
	for _, f := range found {
		if strings.HasSuffix(f.Name(), PinSuffix) {
			pins = append(pins, filepath.Join(dir, f.Name()))
		}
	}
	return pins
}
