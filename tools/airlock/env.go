package main

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/apikey"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/settings"
)

func localAccess() (home.Access, error) {
	dir, err := settings.Home()
	if err != nil {
		return home.Access{}, err
	}
	return home.ReadAccess(dir)
}

func envCommand() *cobra.Command {
	var current bool
	cmd := &cobra.Command{
		Use: "env", Short: "Print export lines for calling the local stack, with our clients or E2B's", Args: wantArgs(0),
		Example: `  eval "$(airlock env)"` + "\n" + `  eval "$(AIRLOCK_URL=https://api.example.com AIRLOCK_API_KEY=... airlock env --current)"`,
		RunE: func(*cobra.Command, []string) error {
			access, err := localAccess()
			if current || err != nil && os.Getenv("AIRLOCK_URL") != "" {
				access, err = currentAccess()
			}
			if err != nil {
				return err
			}
			address, err := url.Parse(access.URL)
			if err != nil {
				return err
			}
			for _, pair := range [][2]string{
				{"AIRLOCK_URL", access.URL}, {"AIRLOCK_API_KEY", access.APIKey}, {"E2B_API_URL", access.URL}, {"E2B_SANDBOX_URL", access.URL},
				{"E2B_VOLUME_API_URL", access.URL},
				// So that nothing falls back to E2B's own servers.
				{"E2B_DOMAIN", address.Host}, {"E2B_API_KEY", strings.Replace(access.APIKey, "airlock_", "e2b_", 1)},
			} {
				fmt.Printf("export %s=%s\n", pair[0], shellWord(pair[1]))
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&current, "current", false, "for the server and key in AIRLOCK_URL and AIRLOCK_API_KEY instead")
	return cmd
}

// currentAccess is what the other commands use.
func currentAccess() (home.Access, error) {
	c, err := client.FromEnv()
	if err != nil {
		return home.Access{}, err
	}
	defer c.Close()
	access, _ := localAccess() // With a key of its own, the client needed none.
	if access.URL = strings.TrimRight(strings.TrimSpace(c.URL()), "/"); !strings.Contains(access.URL, "://") {
		access.URL = "http://" + access.URL
	}
	key, err := apikey.Clean(os.Getenv("AIRLOCK_API_KEY"))
	if err != nil {
		return home.Access{}, err
	}
	if key != "" {
		access.APIKey = key
	}
	return access, nil
}

func consoleCommand() *cobra.Command {
	return &cobra.Command{
		Use: "console", Short: "Print a link that opens the web console; it holds your key", Args: wantArgs(0), Example: `  xdg-open "$(airlock console)"`,
		RunE: withClient(func(context.Context, *client.Client, []string) error {
			access, err := currentAccess()
			if err == nil {
				_, err = fmt.Printf("%s/console/#key=%s\n", access.URL, url.QueryEscape(access.APIKey))
			}
			return err
		}),
	}
}

var plainWord = regexp.MustCompile(`^[\w./:-]+$`)

func shellWord(s string) string {
	if plainWord.MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
}
