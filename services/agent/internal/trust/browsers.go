package trust

import (
	"bytes"
	"encoding/json"
	"errors"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Browsers read no bundle. They take further roots from policies, which hold for every user and profile.

// chromiumPolicies are for Chromium, Chrome, and the Chrome that test tools download.
var chromiumPolicies = []string{
	"/etc/chromium/policies/managed/airlock.json",
	"/etc/opt/chrome/policies/managed/airlock.json",
	"/etc/opt/chrome_for_testing/policies/managed/airlock.json",
}

const (
	// firefoxPolicy is the only file that Firefox reads, so ours go in beside the user's.
	firefoxPolicy = "/etc/firefox/policies/policies.json"
	// firefoxFallback matches the file that Firefox reads where there is no firefoxPolicy.
	firefoxFallback = "/usr/lib*/firefox*/distribution/policies.json"
)

// InstallInBrowsers follows Install, but not in a build, whose steps may want to make the same folders.
// It only logs a failure, since what an image has in those places must not keep it from starting.
func InstallInBrowsers(roots [][]byte) {
	// Encoding gives base64, which is the form that Chromium wants.
	policy, err := json.Marshal(map[string][][]byte{"CACertificates": roots})
	for _, path := range chromiumPolicies {
		err = errors.Join(err, write(path, policy))
	}
	if err = errors.Join(err, installInFirefox(len(roots))); err != nil {
		log.Printf("a browser may not trust the CA: %v", err)
	}
}

func installInFirefox(roots int) error {
	policy, err := os.ReadFile(firefoxPolicy)
	if errors.Is(err, fs.ErrNotExist) {
		policy, err = []byte("{}"), nil
		if found, _ := filepath.Glob(firefoxFallback); len(found) > 0 {
			policy, err = os.ReadFile(found[0])
		}
	}
	if err != nil {
		return err
	}
	if policy, err = withFirefoxRoots(policy, roots); err != nil {
		return err
	}
	return write(firefoxPolicy, policy)
}

// withFirefoxRoots names the files of so many roots in a policy, in place of those of an earlier call.
func withFirefoxRoots(policy []byte, roots int) ([]byte, error) {
	var top map[string]any
	if err := json.Unmarshal(bytes.TrimPrefix(policy, []byte("\uFEFF")), &top); err != nil {
		return nil, err
	}
	if top == nil {
		top = map[string]any{}
	}
	certificates := objectIn(objectIn(top, "policies"), "Certificates")
	files, _ := certificates["Install"].([]any)
	files = slices.DeleteFunc(files, func(file any) bool {
		path, _ := file.(string)
		return strings.HasPrefix(path, localPrefix)
	})
	for i := range roots {
		files = append(files, localFile(i))
	}
	certificates["Install"] = files
	return json.MarshalIndent(top, "", "  ")
}

// objectIn makes the member if there is none.
func objectIn(parent map[string]any, name string) map[string]any {
	object, ok := parent[name].(map[string]any)
	if !ok {
		object = map[string]any{}
		parent[name] = object
	}
	return object
}
