package main

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/atomicfile"
	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/mtls"
)

func initCommand() *cobra.Command {
	var natsHosts, gatewayHosts []string
	cmd := &cobra.Command{
		Use: "init DIR", Short: "Make the credentials that a new fleet starts from; files that exist are kept", Args: cobra.ExactArgs(1),
		Example: "  airlockd init fleet --nats nats.example.com --gateway api.example.com",
		RunE:    func(_ *cobra.Command, args []string) error { return initFleet(args[0], natsHosts, gatewayHosts) },
	}
	cmd.Flags().StringSliceVar(&natsHosts, "nats", nil, "make nats.pem, a certificate for these `hosts`")
	cmd.Flags().StringSliceVar(&gatewayHosts, "gateway", nil, "make gateway.pem, likewise, for these `hosts`")
	return cmd
}

func initFleet(dir string, natsHosts, gatewayHosts []string) error {
	var err error
	// ensure gives a file's content, and makes the file if it is missing.
	ensure := func(name string, mode os.FileMode, content func() ([]byte, error)) (data []byte) {
		path := filepath.Join(dir, name)
		if err != nil {
			return nil
		}
		if data, err = os.ReadFile(path); errors.Is(err, fs.ErrNotExist) {
			if data, err = content(); err == nil {
				err = atomicfile.Write(path, data, mode)
			}
			if err == nil {
				fmt.Fprintln(os.Stderr, "Made", path)
			}
		}
		return data
	}
	exists := func(name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return err == nil
	}
	if !exists("authority.pem") && slices.ContainsFunc([]string{"ca.pem", "nats.conf", "nats.pem", "gateway.pem"}, exists) {
		return fmt.Errorf("%s has files that came from an authority.pem, and not that file; put it back, or use an empty folder", dir)
	}
	err = os.MkdirAll(dir, 0o700)
	file := ensure("authority.pem", 0o600, authority.Generate)
	if err != nil {
		return err
	}
	a, err := authority.Parse(file)
	if err != nil {
		return fmt.Errorf("%s: %w", filepath.Join(dir, "authority.pem"), err)
	}
	ensure("ca.pem", 0o644, func() ([]byte, error) { return a.RootPEM(), nil })
	// The key may well have been moved to a safer place.
	if !exists("operator.sha256") {
		key := ensure("operator.key", 0o600, func() ([]byte, error) { return []byte(home.NewKey() + "\n"), nil })
		ensure("operator.sha256", 0o644, func() ([]byte, error) { return fmt.Appendf(nil, "%x\n", sha256.Sum256(bytes.TrimSpace(key))), nil })
	}
	ensure("nats.conf", 0o644, func() ([]byte, error) {
		config, err := a.NATSConfig()
		return []byte(config), err
	})
	for name, hosts := range map[string][]string{"nats.pem": natsHosts, "gateway.pem": gatewayHosts} {
		if hosts != nil {
			ensure(name, 0o600, func() ([]byte, error) { return a.ServerPair(hosts) })
		}
	}
	return err
}

func tokenCommand() *cobra.Command {
	const longest = 7 * 24 * time.Hour
	var life time.Duration
	cmd := &cobra.Command{
		Use: "token ROLE NAME", Short: "Print a token with which a gateway, broker, builder or worker can join; needs AIRLOCK_AUTHORITY_FILE", Args: cobra.ExactArgs(2),
		RunE: func(_ *cobra.Command, args []string) error {
			role := mtls.Role(args[0])
			if role != mtls.Gateway && role != mtls.Broker && role != mtls.Worker && role != mtls.Builder {
				return fmt.Errorf("the role %q: want gateway, broker, builder or worker", role)
			}
			if life < time.Second || life > longest {
				return fmt.Errorf("--ttl: want from 1s to %s", longest)
			}
			path := os.Getenv("AIRLOCK_AUTHORITY_FILE")
			if path == "" {
				return errors.New("set AIRLOCK_AUTHORITY_FILE to the authority.pem that `airlockd init` made")
			}
			a, err := authority.Read(path)
			if err != nil {
				return err
			}
			token, err := a.Token(role, args[1], life)
			if err == nil {
				_, err = fmt.Println(token)
			}
			return err
		},
	}
	cmd.Flags().DurationVar(&life, "ttl", time.Hour, "how long it lasts")
	return cmd
}
