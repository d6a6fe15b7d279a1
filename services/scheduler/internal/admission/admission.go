// Package admission trades the token that Kubernetes gives a pod for a join token.
// The pod's service account decides its role, and for a worker its node decides its name.
package admission

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/kube"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/settings"
)

const (
	audience = "airlock"
	// tokenLife need only cover the join that follows.
	tokenLife = 5 * time.Minute
	// maxReviews bounds what strangers can have us ask of the cluster at once.
	maxReviews    = 16
	maxTokenBytes = 16 << 10
	callDeadline  = 30 * time.Second
)

// Issuer makes join tokens.
type Issuer interface {
	Token(ctx context.Context, role mtls.Role, name string, life time.Duration) (string, error)
}

// door lets in the service accounts of the cluster's namespace that are named by a prefix and a role.
type door struct {
	cluster *kube.Client
	issuer  Issuer
	// accounts starts the name of each role's service account, with its namespace.
	accounts  string
	reviewing chan struct{}
}

// Start serves until ctx ends.
func Start(ctx context.Context, address string, identity *mtls.Identity, issuer Issuer) error {
	prefix, err1 := settings.Required("AIRLOCK_JOIN_ACCOUNT_PREFIX")
	cluster, err2 := kube.InCluster()
	if err := errors.Join(err1, err2); err != nil {
		return fmt.Errorf("AIRLOCK_JOIN_LISTEN: %w", err)
	}
	listener, err := daemon.Listen(ctx, address)
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler: &door{
			cluster:   cluster,
			issuer:    issuer,
			accounts:  cluster.Namespace + ":" + prefix,
			reviewing: make(chan struct{}, maxReviews),
		},
		ReadTimeout:    callDeadline,
		WriteTimeout:   callDeadline,
		MaxHeaderBytes: maxTokenBytes,
	}
	context.AfterFunc(ctx, func() { server.Close() })
	go func() {
		if err := server.Serve(tls.NewListener(listener, identity.OpenTLS())); ctx.Err() == nil {
			slog.Error("pods can no longer join through this scheduler", "error", err)
		}
	}()
	return nil
}

func (d *door) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	select {
	case d.reviewing <- struct{}{}:
		defer func() { <-d.reviewing }()
	default:
		http.Error(w, "too many pods are joining at once", http.StatusTooManyRequests)
		return
	}
	token, err := d.admit(r.Context(), strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
	switch {
	case err == nil:
		_, _ = io.WriteString(w, token) // The pod asks again.
	case apierr.Forbidden.Has(err):
		http.Error(w, apierr.Message(err), http.StatusForbidden)
	default:
		slog.Warn("a pod could not be let in", "error", err)
		http.Error(w, "the scheduler could not check the token; its log says why", http.StatusServiceUnavailable)
	}
}

func (d *door) admit(ctx context.Context, token string) (string, error) {
	if token == "" {
		return "", apierr.Forbidden.New("send the pod's token")
	}
	pod, err := d.cluster.Review(ctx, token, audience)
	if errors.Is(err, kube.ErrNotValid) {
		return "", apierr.Forbidden.New("%v", err)
	}
	if err != nil {
		return "", err
	}
	suffix, ours := strings.CutPrefix(pod.Account, d.accounts)
	role := mtls.Role(suffix)
	if !ours || !slices.Contains([]mtls.Role{mtls.Gateway, mtls.Broker, mtls.Builder, mtls.Worker}, role) {
		return "", apierr.Forbidden.New("the service account %s has no role in this fleet", pod.Account)
	}
	if role != mtls.Worker {
		return d.issuer.Token(ctx, role, fit(pod.Name, pod.Name), tokenLife)
	}
	if pod.Node == "" || pod.NodeUID == "" {
		return "", apierr.Forbidden.New("the token names no node, as those of Kubernetes 1.30 and later do")
	}
	// A new node may have the name of one whose worker has been removed.
	return d.issuer.Token(ctx, role, fit(pod.Node, pod.NodeUID), tokenLife)
}

// fit makes a name that an identity can have, which differs wherever unique does.
func fit(name, unique string) string {
	const room = 48
	name = strings.ReplaceAll(name[:min(len(name), room)], ".", "_")
	return fmt.Sprintf("%s-%.6x", name, sha256.Sum256([]byte(unique)))
}
