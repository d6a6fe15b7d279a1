// Package version says which build of Airlock a program is.
package version

import (
	"runtime/debug"
	"strings"
)

// String is the module's version, which Go takes from the git tag or commit.
func String() string {
	if info, ok := debug.ReadBuildInfo(); ok && strings.HasPrefix(info.Main.Version, "v") {
		return info.Main.Version[1:]
	}
	return "0.0.0-unknown"
}
