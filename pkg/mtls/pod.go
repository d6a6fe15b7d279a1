package mtls

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/settings"
)

const maxJoinTokenBytes = 16 << 10

// joinToken reads AIRLOCK_JOIN_TOKEN. With AIRLOCK_JOIN_ADDRESS that is a pod's token, which a scheduler trades for one.
func joinToken(ctx context.Context) (string, error) {
	address := os.Getenv("AIRLOCK_JOIN_ADDRESS")
	if address == "" {
		return settings.Secret("AIRLOCK_JOIN_TOKEN")
	}
	client, err := doorClient()
	if err != nil {
		return "", err
	}
	defer client.CloseIdleConnections()
	// All pods start at once, so it is usual that no scheduler is up yet.
	for try := 0; ; try++ {
		own, err := settings.Secret("AIRLOCK_JOIN_TOKEN") // The kubelet renews it.
		if err != nil {
			return "", err
		}
		token, err := trade(ctx, client, address, own)
		if err == nil || errors.Is(err, errNotLetIn) {
			return token, err
		}
		if try%30 == 0 {
			slog.Info("waiting for a scheduler to join through", "error", err)
		}
		if !daemon.Sleep(ctx, time.Second) {
			return "", err
		}
	}
}

func doorClient() (*http.Client, error) {
	path, err := settings.Required("AIRLOCK_JOIN_CA_FILE")
	if err != nil {
		return nil, err
	}
	root, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("AIRLOCK_JOIN_CA_FILE: %w", err)
	}
	config := &tls.Config{MinVersion: tls.VersionTLS13, RootCAs: x509.NewCertPool(), ServerName: Scheduler.Hostname()}
	if !config.RootCAs.AppendCertsFromPEM(root) {
		return nil, fmt.Errorf("AIRLOCK_JOIN_CA_FILE: %s holds no certificate", path)
	}
	return &http.Client{Transport: &http.Transport{TLSClientConfig: config}, Timeout: renewDeadline}, nil
}

var errNotLetIn = errors.New("the scheduler did not let this pod in")

func trade(ctx context.Context, client *http.Client, address, own string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+address+"/join", nil)
	if err != nil {
		return "", err
	}
	req.Header.Set("Authorization", "Bearer "+own)
	resp, err := client.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxJoinTokenBytes))
	text := strings.TrimSpace(string(body))
	switch resp.StatusCode {
	case http.StatusOK:
		return text, err
	case http.StatusForbidden:
		return "", fmt.Errorf("%w: %s", errNotLetIn, text)
	}
	return "", fmt.Errorf("%s: %s", resp.Status, text)
}
