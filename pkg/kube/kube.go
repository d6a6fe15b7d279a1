// Package kube makes the few calls to Kubernetes' API that our pods need.
// client-go would add all of that API's types to airlockd.
package kube

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"
)

const (
	callDeadline = 15 * time.Second
	// maxAnswerBytes is above the largest Secret.
	maxAnswerBytes = 4 << 20
)

// Client acts as a pod's service account.
type Client struct {
	// Namespace is the pod's.
	Namespace string

	url, tokenFile string
	http           *http.Client
}

// InCluster reads what the kubelet gives every pod.
func InCluster() (*Client, error) {
	host := os.Getenv("KUBERNETES_SERVICE_HOST")
	if host == "" {
		return nil, errors.New("this needs a pod in Kubernetes, and KUBERNETES_SERVICE_HOST is not set")
	}
	url := "https://" + net.JoinHostPort(host, os.Getenv("KUBERNETES_SERVICE_PORT"))
	return New(url, "/var/run/secrets/kubernetes.io/serviceaccount")
}

// New takes a folder with the files ca.crt, namespace and token.
func New(url, account string) (*Client, error) {
	ca, err1 := os.ReadFile(filepath.Join(account, "ca.crt"))
	namespace, err2 := os.ReadFile(filepath.Join(account, "namespace"))
	if err := errors.Join(err1, err2); err != nil {
		return nil, fmt.Errorf("the pod's service account: %w", err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}}
	return &Client{
		Namespace: string(namespace),
		url:       url,
		tokenFile: filepath.Join(account, "token"),
		http:      &http.Client{Transport: transport, Timeout: callDeadline},
	}, nil
}

// call gives fs.ErrNotExist for an object that is not there.
func (c *Client) call(ctx context.Context, method, path string, in, out any) error {
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	if in == nil {
		body = nil
	}
	req, err := http.NewRequestWithContext(ctx, method, c.url+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	token, err := os.ReadFile(c.tokenFile) // The kubelet renews it.
	if err != nil {
		return fmt.Errorf("the pod's service account: %s", err.Error())
	}
	req.Header.Set("Authorization", "Bearer "+string(token))
	req.Header.Set("Content-Type", "application/json")
	resp, err := c.http.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	answer := json.NewDecoder(io.LimitReader(resp.Body, maxAnswerBytes))
	switch resp.StatusCode {
	case http.StatusOK, http.StatusCreated, http.StatusAccepted:
		return answer.Decode(out)
	case http.StatusNotFound:
		return fmt.Errorf("%s: %w", path, fs.ErrNotExist)
	}
	var refusal struct{ Message string }
	_ = answer.Decode(&refusal) // The status says enough.
	return fmt.Errorf("%s %s: %s: %s", method, path, resp.Status, refusal.Message)
}
