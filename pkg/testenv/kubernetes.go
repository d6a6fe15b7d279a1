package testenv

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/confine"
)

// Cluster is Kubernetes' own API server on etcd.
type Cluster struct {
	// Dir has a kubeconfig for "admin" and for each node, and the logs.
	Dir string
	// Bin has Kubernetes' programs, and Helm.
	Bin string
	// Address is the API server's, and CAFile vouches for it.
	Address, CAFile string

	t testing.TB
}

// StartCluster serves on one of this machine's addresses until the test ends.
func StartCluster(t testing.TB, ip string, nodes ...string) *Cluster {
	t.Helper()
	bin, err := Bin()
	if err != nil {
		t.Fatal(err)
	}
	_, port, _ := net.SplitHostPort(FreeAddress())
	c := &Cluster{Dir: t.TempDir(), Bin: filepath.Join(bin, "kubernetes/bin"), Address: net.JoinHostPort(ip, port), t: t}
	if _, err := os.Stat(c.Bin); err != nil {
		t.Skip("this needs Kubernetes' programs, which `make test` installs if there is micromamba")
	}
	c.CAFile = c.path("certs/apiserver.crt")
	tokens := c.addUsers(nodes)
	etcd, peer := "http://"+FreeAddress(), "http://"+FreeAddress()
	c.Start("etcd", "--data-dir", c.path("etcd"), "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
		"--listen-peer-urls", peer)
	// It cannot name an address of loopback as that of the Service "kubernetes".
	reconciler, advertised := "lease", ip
	if net.ParseIP(ip).IsLoopback() {
		reconciler, advertised = "none", "192.0.2.1"
	}
	key := c.write("accounts.key", newSigningKey(t))
	c.Start("kube-apiserver", "--etcd-servers", etcd, "--cert-dir", c.path("certs"),
		"--bind-address", ip, "--secure-port", port, "--advertise-address", advertised,
		"--endpoint-reconciler-type", reconciler, "--service-cluster-ip-range", "10.96.0.0/16",
		"--token-auth-file", tokens, "--authorization-mode", "Node,RBAC", "--enable-admission-plugins", "NodeRestriction",
		"--service-account-issuer", "https://kubernetes.test", "--service-account-key-file", key,
		"--service-account-signing-key-file", key, "--allow-privileged", "--kubelet-preferred-address-types", "InternalIP")
	c.awaitReady()
	return c
}

func (c *Cluster) path(name string) string { return filepath.Join(c.Dir, name) }

func (c *Cluster) write(name string, data []byte) string {
	if err := os.WriteFile(c.path(name), data, 0o600); err != nil {
		c.t.Fatal(err)
	}
	return c.path(name)
}

func newSigningKey(t testing.TB) []byte {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		t.Fatal(err)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})
}

// addUsers writes the kubeconfigs, and gives the file of their tokens.
func (c *Cluster) addUsers(nodes []string) string {
	const config = `{"apiVersion": "v1", "kind": "Config", "current-context": "test",
"clusters": [{"name": "test", "cluster": {"server": "https://%s", "certificate-authority": "certs/apiserver.crt"}}],
"users": [{"name": "test", "user": {"token": %q}}],
"contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}]}`
	var tokens []byte
	add := func(file, user, group string) {
		token := rand.Text()
		tokens = fmt.Appendf(tokens, "%s,%s,%[2]s,%s\n", token, user, group)
		c.write(file, fmt.Appendf(nil, config, c.Address, token))
	}
	add("admin", "admin", "system:masters")
	for _, node := range nodes {
		add(node, "system:node:"+node, "system:nodes")
	}
	return c.write("tokens.csv", tokens)
}

func (c *Cluster) awaitReady() {
	const patience = 2 * time.Minute
	for deadline := time.Now().Add(patience); ; time.Sleep(200 * time.Millisecond) {
		_, err := c.Try("", "kubectl", "get", "--raw", "/readyz")
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			log, _ := os.ReadFile(c.path("kube-apiserver.log"))
			c.t.Fatalf("%v; its log ends:\n%s", err, log[max(0, len(log)-2000):])
		}
	}
}

// Start runs one of Kubernetes' programs until the test ends.
func (c *Cluster) Start(program string, args ...string) {
	part := &Part{log: c.path(program + ".log"), cmd: confine.Command{
		Path: filepath.Join(c.Bin, program), Args: append([]string{program}, args...), ParentDeath: syscall.SIGKILL,
	}}
	if err := part.Start(); err != nil {
		c.t.Fatal(err)
	}
	c.t.Cleanup(func() { part.Stop(syscall.SIGKILL) })
}

// Try runs kubectl or helm as the administrator, and gives its output. A warning is an error.
func (c *Cluster) Try(input, program string, args ...string) (string, error) {
	cmd := exec.Command(filepath.Join(c.Bin, program), args...)
	cmd.Env = []string{"KUBECONFIG=" + c.path("admin"), "HOME=" + c.Dir}
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil || strings.Contains(stderr.String(), "Warning:") {
		return string(out), fmt.Errorf("%s %s: %s%s", program, strings.Join(args, " "), out, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}
