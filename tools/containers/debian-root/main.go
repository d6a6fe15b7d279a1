// Command debian-root writes a minimal Debian 13 as a tar archive, for `docker import`.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/airlock/airlock/pkg/guestkit"
)

func main() {
	config, err := guestkit.FromEnv(os.Stderr)
	if err == nil {
		err = config.Cache.MinimalRoot(context.Background(), os.Stdout)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "debian-root:", err)
		os.Exit(1)
	}
}
