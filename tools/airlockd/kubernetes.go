package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/airlock/airlock/pkg/kube"
)

func secretsCommand() *cobra.Command {
	var natsHosts, gatewayHosts []string
	cmd := &cobra.Command{
		Use:   "init-secrets PREFIX",
		Short: "In a pod: do as init does, into the Secrets PREFIXkeys, PREFIXworkers and PREFIXmaster-keys",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			cluster, err := kube.InCluster()
			if err != nil {
				return err
			}
			return initSecrets(cmd.Context(), cluster, args[0], natsHosts, gatewayHosts)
		},
	}
	cmd.Flags().StringSliceVar(&natsHosts, "nats", nil, "make nats.pem, a certificate for these `hosts`")
	cmd.Flags().StringSliceVar(&gatewayHosts, "gateway", nil, "make gateway.pem, likewise, for these `hosts`")
	return cmd
}

// initSecrets keeps every key that is there. Helm does not own these Secrets, so they outlast a release.
func initSecrets(ctx context.Context, cluster *kube.Client, prefix string, natsHosts, gatewayHosts []string) error {
	keys, err := cluster.GetSecret(ctx, prefix+"keys")
	if err != nil {
		return err
	}
	if err := initFiles(keys.Data, natsHosts, gatewayHosts); err != nil {
		return err
	}
	if err := addTrialPasswords(keys.Data); err != nil {
		return err
	}
	if err := cluster.SaveSecret(ctx, keys); err != nil {
		return err
	}
	// A node can read the whole of any Secret that its pods name, so workers have one of their own.
	workers, err := cluster.GetSecret(ctx, prefix+"workers")
	if err != nil {
		return err
	}
	workers.Data = map[string][]byte{"ca.pem": keys.Data["ca.pem"], "s3.reader": keys.Data["s3.reader"]}
	if err := cluster.SaveSecret(ctx, workers); err != nil {
		return err
	}
	// The first broker fills it, and may change no other.
	master, err := cluster.GetSecret(ctx, prefix+"master-keys")
	if err != nil {
		return err
	}
	return cluster.SaveSecret(ctx, master)
}

// initFiles is initFleet for files in memory.
func initFiles(files map[string][]byte, natsHosts, gatewayHosts []string) error {
	dir, err := os.MkdirTemp("", "airlock-init-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	for name, data := range files {
		// These are made anew, since an upgrade may bring other hosts.
		if name != "nats.pem" && name != "gateway.pem" {
			err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), data, 0o600))
		}
	}
	if err != nil {
		return err
	}
	if err := initFleet(dir, natsHosts, gatewayHosts); err != nil {
		return err
	}
	made, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, file := range made {
		if files[file.Name()], err = os.ReadFile(filepath.Join(dir, file.Name())); err != nil {
			return err
		}
	}
	return nil
}

// addTrialPasswords serves the Postgres and the store that the chart can include.
func addTrialPasswords(files map[string][]byte) (err error) {
	for _, name := range []string{"postgres.password", "s3.writer", "s3.reader"} {
		if len(files[name]) == 0 {
			files[name] = []byte(rand.Text())
		}
	}
	identity := func(name string, actions ...string) map[string]any {
		key := map[string]string{"accessKey": name, "secretKey": string(files["s3."+name])}
		return map[string]any{"name": name, "credentials": []any{key}, "actions": actions}
	}
	identities := []any{identity("writer", "Read", "Write", "List"), identity("reader", "Read", "List")}
	if files["s3.json"], err = json.Marshal(map[string]any{"identities": identities}); err != nil {
		return fmt.Errorf("s3.json: %w", err)
	}
	return nil
}

func stopWorkersCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "stop-workers DAEMONSET",
		Short: "In a pod: delete the workers, and wait while they put their sandboxes into the store",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			cluster, err := kube.InCluster()
			if err != nil {
				return err
			}
			return cluster.DeleteDaemonSet(cmd.Context(), args[0])
		},
	}
}
