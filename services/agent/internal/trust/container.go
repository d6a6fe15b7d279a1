package trust

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"
)

// maxBundleBytes is far above any real bundle.
const maxBundleBytes = 16 << 20

// anchors is to Fedora what local is to Debian and Alpine. It is used only where it exists.
const anchors = "/etc/pki/ca-trust/source/anchors"

// containerBundles adds Alpine's second name for its bundle.
var containerBundles = slices.Concat([]string{bundle}, otherBundles, []string{"/etc/ssl/cert.pem"})

// Lend adds the roots to the root filesystem of a container, which this process must be confined to.
// It returns the variables for the container, given where that sees Folder.
//
// The bundles are changed in place. A file mounted over one would keep its package from replacing it.
func Lend(roots [][]byte, folder string) map[string]string {
	var own []byte
	for i, root := range roots {
		own = append(own, encode(root)...)
		// For a bundle that is installed or rebuilt later. A root that cannot be written to has neither.
		_ = write(localFile(i), encode(root))
		_ = os.WriteFile(fmt.Sprintf("%s/airlock-%d.crt", anchors, i), encode(root), 0o644)
	}
	found := ""
	for _, path := range containerBundles {
		lent := edit(path, func(all []byte) []byte { return slices.Concat(takeBack(all, roots), []byte("\n"), own) })
		if lent && found == "" {
			found = path
		}
	}
	return envFor(cmp.Or(found, folder+"/"+filepath.Base(bundleCopy)), folder)
}

// TakeBack undoes Lend, so that no image that is made of the container trusts the roots.
func TakeBack(roots [][]byte) {
	for _, path := range containerBundles {
		edit(path, func(all []byte) []byte { return takeBack(all, roots) })
	}
	for i := range roots {
		os.Remove(localFile(i))
		os.Remove(fmt.Sprintf("%s/airlock-%d.crt", anchors, i))
	}
}

// takeBack leaves a bundle that only Lend has changed exactly as it was.
func takeBack(all []byte, roots [][]byte) []byte {
	lent := []byte("\n")
	for _, root := range roots {
		lent = append(lent, encode(root)...)
	}
	if rest, ok := bytes.CutSuffix(all, lent); ok && bytes.HasSuffix(rest, []byte("\n")) {
		all = rest
	}
	for _, root := range roots {
		all = bytes.ReplaceAll(all, encode(root), nil)
	}
	return all
}

// edit keeps a file's owner, mode and time, and reports whether it is there to change.
func edit(path string, change func([]byte) []byte) bool {
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxBundleBytes {
		return false
	}
	before, err := os.ReadFile(path)
	if err != nil {
		return false
	}
	after := change(before)
	if bytes.Equal(before, after) {
		return true
	}
	return os.WriteFile(path, after, 0) == nil && os.Chtimes(path, time.Time{}, info.ModTime()) == nil
}
