// Package client is Airlock's Go client: the generated gRPC services, ready to
// call, and helpers for what takes more than one call.
//
//	c, err := client.FromEnv()
//	sb, err := c.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{})
//	out, err := c.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sb.Id, Command: "uname -r"})
//
// Package apierr tells its errors apart.
package client

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apikey"
	"github.com/airlock/airlock/pkg/home"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/settings"
)

// Client calls one Airlock server. It is safe for concurrent use.
type Client struct {
	airlockv1.SandboxServiceClient
	airlockv1.SnapshotServiceClient
	airlockv1.VolumeServiceClient
	airlockv1.ProcessServiceClient
	airlockv1.FileServiceClient
	airlockv1.PoolServiceClient
	airlockv1.EgressServiceClient
	airlockv1.ProfileServiceClient
	airlockv1.ApprovalServiceClient
	airlockv1.WebhookServiceClient
	airlockv1.SecretServiceClient
	airlockv1.RotationServiceClient
	airlockv1.UsageServiceClient
	airlockv1.TokenServiceClient
	airlockv1.AuditServiceClient
	airlockv1.WorkerServiceClient
	airlockv1.TenantServiceClient
	airlockv1.KeyServiceClient
	airlockv1.TemplateServiceClient
	airlockv1.BuildServiceClient
	airlockv1.PortServiceClient
	airlockv1.ServerServiceClient

	conn *grpc.ClientConn
	url  string
}

// FromEnv uses AIRLOCK_URL and AIRLOCK_API_KEY, or else the local stack in
// AIRLOCK_HOME. The local key is never sent to another server.
func FromEnv() (*Client, error) {
	serverURL, key := os.Getenv("AIRLOCK_URL"), os.Getenv("AIRLOCK_API_KEY")
	if serverURL != "" && key != "" {
		return New(serverURL, key)
	}
	dir, err := settings.Home()
	if err != nil {
		return nil, err
	}
	local, err := home.ReadAccess(dir)
	if serverURL != "" && serverURL != local.URL {
		return nil, errors.New("AIRLOCK_URL is set, so AIRLOCK_API_KEY must be too")
	}
	if err != nil {
		return nil, err
	}
	return New(local.URL, cmp.Or(key, local.APIKey))
}

// New makes a client for a URL such as http://127.0.0.1:7700. It connects on
// first use. For https it trusts AIRLOCK_CA_FILE if that is set, and else the system.
func New(serverURL, apiKey string) (*Client, error) {
	address, secure, err := parseURL(serverURL)
	if err != nil {
		return nil, err
	}
	apiKey, err = apikey.Clean(apiKey)
	if err != nil {
		return nil, err
	}
	transport := insecure.NewCredentials()
	if secure {
		roots, err := trustedRoots()
		if err != nil {
			return nil, err
		}
		transport = credentials.NewTLS(&tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots})
	}
	conn, err := grpc.NewClient(address, append(limits.DialOptions(),
		grpc.WithTransportCredentials(transport),
		grpc.WithPerRPCCredentials(bearer(apiKey)),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: time.Minute}),
		grpc.WithUnaryInterceptor(retry),
	)...)
	if err != nil {
		return nil, err
	}
	c := Over(conn)
	c.conn, c.url = conn, serverURL
	return c, nil
}

// Over makes a client of a connection that stays the caller's, to authenticate and to close.
func Over(conn grpc.ClientConnInterface) *Client {
	return &Client{
		SandboxServiceClient:  airlockv1.NewSandboxServiceClient(conn),
		SnapshotServiceClient: airlockv1.NewSnapshotServiceClient(conn),
		VolumeServiceClient:   airlockv1.NewVolumeServiceClient(conn),
		ProfileServiceClient:  airlockv1.NewProfileServiceClient(conn),
		ApprovalServiceClient: airlockv1.NewApprovalServiceClient(conn),
		WebhookServiceClient:  airlockv1.NewWebhookServiceClient(conn),
		ProcessServiceClient:  airlockv1.NewProcessServiceClient(conn),
		FileServiceClient:     airlockv1.NewFileServiceClient(conn),
		EgressServiceClient:   airlockv1.NewEgressServiceClient(conn),
		SecretServiceClient:   airlockv1.NewSecretServiceClient(conn),
		RotationServiceClient: airlockv1.NewRotationServiceClient(conn),
		PoolServiceClient:     airlockv1.NewPoolServiceClient(conn),
		UsageServiceClient:    airlockv1.NewUsageServiceClient(conn),
		TokenServiceClient:    airlockv1.NewTokenServiceClient(conn),
		AuditServiceClient:    airlockv1.NewAuditServiceClient(conn),
		WorkerServiceClient:   airlockv1.NewWorkerServiceClient(conn),
		TenantServiceClient:   airlockv1.NewTenantServiceClient(conn),
		KeyServiceClient:      airlockv1.NewKeyServiceClient(conn),
		TemplateServiceClient: airlockv1.NewTemplateServiceClient(conn),
		BuildServiceClient:    airlockv1.NewBuildServiceClient(conn),
		PortServiceClient:     airlockv1.NewPortServiceClient(conn),
		ServerServiceClient:   airlockv1.NewServerServiceClient(conn),
	}
}

func trustedRoots() (*x509.CertPool, error) {
	path := os.Getenv("AIRLOCK_CA_FILE")
	if path == "" {
		return nil, nil
	}
	data, err := os.ReadFile(path)
	roots := x509.NewCertPool()
	if err == nil && !roots.AppendCertsFromPEM(bytes.TrimPrefix(data, []byte("\uFEFF"))) {
		err = fmt.Errorf("%s holds no certificate in PEM form", path)
	}
	if err != nil {
		return nil, fmt.Errorf("AIRLOCK_CA_FILE: %w", err)
	}
	return roots, nil
}

func readURL(text string) (*url.URL, error) {
	if text = strings.TrimSpace(text); !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || strings.Trim(u.Path, "/") != "" {
		return nil, fmt.Errorf("%q is not a server's URL; write one like http://127.0.0.1:7700", text)
	}
	return u, nil
}

func parseURL(text string) (address string, secure bool, err error) {
	u, err := readURL(text)
	if err != nil {
		return "", false, err
	}
	port := map[string]string{"http": "80", "https": "443"}[u.Scheme]
	return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port)), u.Scheme == "https", nil
}

// URL is the server's.
func (c *Client) URL() string { return c.url }

// Close ends the connection, and all calls on it.
func (c *Client) Close() error {
	if c.conn == nil {
		return nil
	}
	return c.conn.Close()
}

type bearer string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(b)}, nil
}

func (bearer) RequireTransportSecurity() bool { return false }

// WithIdempotencyKey makes the call with ctx safe to repeat, even from another
// process. Without it, each call gets a random key for its own retries.
func WithIdempotencyKey(ctx context.Context, key string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, rpcmeta.IdempotencyKey, key)
}
