// Package trust makes the guest's programs trust the interception CA, with no
// flag of theirs. They look in many places, and this writes to them all.
package trust

import (
	"bytes"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

const (
	bundle = "/etc/ssl/certs/ca-certificates.crt"
	// local is where update-ca-certificates finds them, should it rebuild the bundle.
	local = "/usr/local/share/ca-certificates"
	// localPrefix starts the name of each of ours there.
	localPrefix = local + "/airlock-"
	// Folder has our own files.
	Folder   = "/etc/airlock"
	ownRoots = Folder + "/roots.pem"
	keyStore = Folder + "/roots.jks"
	// bundleCopy is for containers whose images have no bundle.
	bundleCopy = Folder + "/bundle.pem"
)

// otherBundles are those of Red Hat's and SUSE's families, which their libcurl reads.
var otherBundles = []string{
	"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/pki/tls/certs/ca-bundle.crt", "/var/lib/ca-certificates/ca-bundle.pem",
}

// Env points the programs that bring their own roots at the guest's.
var Env = envFor(bundle, Folder)

// Files matches those that Install writes.
var Files = slices.Concat([]string{Folder, bundle, localPrefix + "*.crt", firefoxPolicy}, otherBundles, chromiumPolicies)

// envFor is Env where the bundle and Folder are elsewhere.
func envFor(bundle, folder string) map[string]string {
	return map[string]string{
		"SSL_CERT_FILE": bundle, "REQUESTS_CA_BUNDLE": bundle, "CURL_CA_BUNDLE": bundle, "PIP_CERT": bundle,
		"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": bundle, "NODE_EXTRA_CA_CERTS": folder + "/" + filepath.Base(ownRoots),
		"JAVA_TOOL_OPTIONS": "-Djavax.net.ssl.trustStore=" + folder + "/" + filepath.Base(keyStore),
	}
}

// Install replaces the roots of an earlier call, and leaves all others.
func Install(roots [][]byte) error {
	earlier := Installed()
	old, _ := filepath.Glob(localPrefix + "*.crt")
	for _, path := range old {
		_ = os.Remove(path)
	}
	var own []byte
	var err error
	for i, root := range roots {
		block := encode(root)
		own, err = append(own, block...), errors.Join(err, write(localFile(i), block))
	}
	all, _ := os.ReadFile(bundle) // An image need not have one.
	for _, path := range otherBundles {
		if info, missing := os.Lstat(path); missing != nil || !info.Mode().IsRegular() {
			continue
		}
		other, unread := os.ReadFile(path)
		if err = errors.Join(err, unread, write(path, append(without(other, earlier), own...))); len(all) == 0 {
			all = other
		}
	}
	all = append(without(all, earlier), own...)
	return errors.Join(err, write(bundle, all), write(bundleCopy, all), write(keyStore, javaKeyStore(all)), write(ownRoots, own))
}

func localFile(i int) string { return fmt.Sprint(localPrefix, i, ".crt") }

func encode(root []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: root})
}

// without ends in a whole line.
func without(all []byte, roots [][]byte) []byte {
	for _, root := range roots {
		all = bytes.ReplaceAll(all, encode(root), nil)
	}
	if len(all) > 0 && !bytes.HasSuffix(all, []byte("\n")) {
		all = append(all, '\n')
	}
	return all
}

// Installed returns the roots that Install was last given.
func Installed() (roots [][]byte) {
	own, _ := os.ReadFile(ownRoots)
	for block, rest := pem.Decode(own); block != nil; block, rest = pem.Decode(rest) {
		roots = append(roots, block.Bytes)
	}
	return roots
}

// Scrub takes the roots out of what update-ca-certificates has written below dir, so
// that a template does not go on trusting them once they are retired.
func Scrub(dir string, roots [][]byte) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return
	}
	defer root.Close()
	for _, path := range append([]string{bundle}, otherBundles...) {
		if all, err := root.ReadFile(path[1:]); err == nil {
			_ = root.WriteFile(path[1:], without(all, roots), 0o644) // It has only shrunk.
		}
	}
}

// write renames, since programs may be reading.
func write(path string, data []byte) error {
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path+".new", data, 0o644)); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
