package controlplane

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/testenv"
)

const chart = "../../deployments/helm"

// cluster is a real API server with no nodes, and so no pod runs. `make test-kubernetes` has those.
type cluster struct {
	*testenv.Cluster
	t *testing.T
}

func (c cluster) run(input, program string, args ...string) string {
	c.t.Helper()
	return must(c.Try(input, program, args...))(c.t)
}

func (c cluster) render(values ...string) (string, error) {
	args := []string{"template", "test", chart, "--kube-version", "1.34.0"}
	for _, value := range values {
		args = append(args, "--set", value)
	}
	return c.Try("", "helm", args...)
}

func (c cluster) secret(name, key string) string {
	c.t.Helper()
	encoded := c.run("", "kubectl", "get", "secret", name, "-o", fmt.Sprintf(`go-template={{index .data %q}}`, key))
	return string(must(base64.StdEncoding.DecodeString(encoded))(c.t))
}

// asPods gives a folder of programs, in which each role of airlockd has what the kubelet would give its pod.
func (c cluster) asPods() string {
	t, dir := c.t, c.t.TempDir()
	for command, account := range map[string]string{"init-secrets": "init", "scheduler": "scheduler", "broker": "broker"} {
		check(t, os.Mkdir(filepath.Join(dir, command), 0o700))
		for name, content := range map[string]string{
			"ca.crt":    string(must(os.ReadFile(c.CAFile))(t)),
			"namespace": "default",
			"token":     c.run("", "kubectl", "create", "token", "test-"+account),
		} {
			check(t, os.WriteFile(filepath.Join(dir, command, name), []byte(content), 0o600))
		}
	}
	host, port, _ := net.SplitHostPort(c.Address)
	script := fmt.Sprintf(`#!/bin/sh
export KUBERNETES_SERVICE_HOST=%s KUBERNETES_SERVICE_PORT=%s
exec unshare --mount sh -ec 'mount -t tmpfs run /var/run; mkdir -p /var/run/secrets/kubernetes.io
	ln -s "%s/$1" /var/run/secrets/kubernetes.io/serviceaccount; exec "%s/airlockd" "$@"' airlockd "$@"
`, host, port, dir, must(testenv.Bin())(t))
	check(t, os.WriteFile(filepath.Join(dir, "airlockd"), []byte(script), 0o700))
	return dir
}

func TestChart(t *testing.T) {
	testenv.NeedRoot(t)
	c := cluster{testenv.StartCluster(t, "127.0.0.1"), t}
	c.run("", "helm", "lint", "--strict", "--kube-version", "1.34.0", chart)

	t.Run("the API server takes it", func(t *testing.T) {
		c := cluster{c.Cluster, t}
		external := must(c.render("postgres.urlSecret=db", "nats.url=tls://nats.test:4222", "store.url=s3://bucket",
			"store.schedulerSecret=a", "store.workerSecret=b", "gateway.tlsSecret=tls", "egressCASecret=ca",
			"ingress.enabled=true", "ingress.host=api.example.com", "ingress.previewDomain=preview.example.com",
			"ingress.grpcHost=grpc.example.com", "ingress.tlsSecret=tls",
			"networkPolicy.metricsFrom[0].podSelector.matchLabels.app=prometheus",
			"env.AIRLOCK_LOG_FORMAT=json", `worker.env.A=$(B) "c": d`, "worker.env.AIRLOCK_WORKER_SANDBOXES=1000000"))(t)
		for _, manifests := range []string{must(c.render())(t), external} {
			c.run(manifests, "kubectl", "apply", "--dry-run=server", "--validate=strict", "-f", "-")
		}
		equal(t, "servers beside external ones", strings.Contains(external, "StatefulSet"), false)
		for _, want := range []string{`value: "$$(B) \"c\": d"`, `value: "1000000"`} {
			equal(t, want, strings.Contains(external, want), true)
		}
		equal(t, "a PodMonitor", strings.Contains(must(c.render("metrics.podMonitor=true"))(t), "kind: PodMonitor"), true)
	})

	t.Run("wrong values are named", func(t *testing.T) {
		for value, name := range map[string]string{
			"gatway.replicas=1": "gatway", "broker.replicas=0": "replicas", "ingress.enabled=true": "host",
			"store.url=/folder": "url", "worker.guestMemory=lots": "guestMemory",
		} {
			if _, err := c.render(value); err == nil || !regexp.MustCompile(`(?s)schema.*`+name).MatchString(err.Error()) {
				t.Errorf("%s gave %v", value, err)
			}
		}
	})

	t.Run("only the worker is privileged", func(t *testing.T) {
		c := cluster{c.Cluster, t}
		c.run("", "kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
		defer c.run("", "kubectl", "label", "namespace", "default", "pod-security.kubernetes.io/warn-")
		var err error
		until(t, "the label is in force", func() bool {
			_, err = c.Try(must(c.render())(t), "kubectl", "apply", "--dry-run=server", "-f", "-")
			return err != nil
		})
		equal(t, err.Error(), strings.Count(err.Error(), "Warning:"), 1)
		equal(t, err.Error(), strings.Contains(err.Error(), `privileged (container "worker"`), true)
	})

	_, _ = c.Try(must(c.render())(t), "kubectl", "apply", "-f", "-") // It may still warn.
	pods := c.asPods()
	initSecrets := func(host string) {
		out, err := exec.Command(pods+"/airlockd", "init-secrets", "test-", "--nats", "nats", "--gateway", host).CombinedOutput()
		if err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	}
	initSecrets("one.test")
	door := testenv.FreeAddress()
	p := startPlane(t, 1, testenv.Programs(pods),
		"AIRLOCK_MASTER_KEY_SECRET=test-master-keys", "AIRLOCK_JOIN_LISTEN="+door, "AIRLOCK_JOIN_ACCOUNT_PREFIX=test-")

	t.Run("keys are made once", func(t *testing.T) {
		c, p := cluster{c.Cluster, t}, p.in(t)
		kept := func() string {
			return c.secret("test-keys", "authority.pem") + c.secret("test-keys", "operator.key") +
				c.secret("test-keys", "s3.json") + c.secret("test-workers", "s3.reader") +
				c.secret("test-master-keys", "master-keys.json")
		}
		check(t, p.setSecret("before", "api.test"))
		before, certificate := kept(), c.secret("test-keys", "gateway.pem")
		initSecrets("two.test")
		equal(t, "the keys are the same", kept() == before, true)
		equal(t, "the gateway's certificate is the same", c.secret("test-keys", "gateway.pem") == certificate, false)

		must(p.api.RotateMasterKey(t.Context(), &airlockv1.RotateMasterKeyRequest{}))(t)
		equal(t, "master keys", strings.Count(c.secret("test-master-keys", "master-keys.json"), `="`), 2)
		p.kill("broker-1")
		p.start("broker-1")
		must(p.api.RotateMasterKey(t.Context(), &airlockv1.RotateMasterKeyRequest{}))(t) // It opens all that is sealed.
	})

	t.Run("a pod joins as what its account and node say", func(t *testing.T) {
		wantPodsAdmitted(cluster{c.Cluster, t}, p.in(t), door)
	})
}

// podToken makes a pod on a node, and gives a token of its own.
func (c cluster) podToken(pod, account, audience string) string {
	c.run(fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": %q}, "spec": {"serviceAccountName": %q,
		"nodeName": "node.example.com", "containers": [{"name": "main", "image": "none"}]}}`, pod, account),
		"kubectl", "create", "-f", "-")
	return c.run("", "kubectl", "create", "token", account, "--audience", audience,
		"--bound-object-kind", "Pod", "--bound-object-name", pod)
}

func wantPodsAdmitted(c cluster, p *plane, door string) {
	t := c.t
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: mtls.Scheduler.Hostname()}
	config.RootCAs.AppendCertsFromPEM(p.fleet.Authority.RootPEM())
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: config}}
	knock := func(token string) string {
		req := must(http.NewRequest(http.MethodPost, "https://"+door+"/join", nil))(t)
		req.Header.Set("Authorization", "Bearer "+token)
		resp := must(client.Do(req))(t)
		defer resp.Body.Close()
		if id, err := mtls.ParseToken(string(must(io.ReadAll(resp.Body))(t))); err == nil {
			return fmt.Sprint(id.Role(), " ", id.Name())
		}
		return resp.Status
	}
	c.run(`{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node.example.com"}}`, "kubectl", "create", "-f", "-")
	c.run("", "kubectl", "create", "serviceaccount", "worker")

	worker := c.podToken("first", "test-worker", "airlock")
	joined := knock(worker)
	equal(t, joined, strings.HasPrefix(joined, "worker node_example_com-"), true)
	equal(t, "the node's next pod", knock(c.podToken("second", "test-worker", "airlock")), joined)

	// A service joins with no more than this.
	dir := t.TempDir()
	check(t, os.WriteFile(dir+"/ca.pem", p.fleet.Authority.RootPEM(), 0o600))
	for name, value := range map[string]string{
		"AIRLOCK_JOIN_ADDRESS": door, "AIRLOCK_JOIN_CA_FILE": dir + "/ca.pem", "AIRLOCK_IDENTITY_FILE": dir + "/identity.pem",
		"AIRLOCK_JOIN_TOKEN": c.podToken("third", "test-builder", "airlock"), "AIRLOCK_SCHEDULER_ADDRESS": p.fleet.Schedulers,
	} {
		t.Setenv(name, value)
	}
	equal(t, "the role", must(mtls.FromEnv(t.Context(), mtls.Builder))(t).Role(), mtls.Builder)

	name := strings.TrimPrefix(joined, "worker ")
	p.exec("INSERT INTO workers (name, address, cpus, memory_mib, sandboxes, removed) VALUES ($1, '', 0, 0, 0, true)", name)
	for what, token := range map[string]string{
		"a removed worker's": worker,
		"none":               "",
		"nonsense":           "a.b.c",
		"for another":        c.podToken("fourth", "test-gateway", "other"),
		"of no role":         c.podToken("fifth", "worker", "airlock"),
		"a scheduler's":      c.podToken("sixth", "test-scheduler", "airlock"),
		"of no pod":          c.run("", "kubectl", "create", "token", "test-gateway", "--audience", "airlock"),
	} {
		equal(t, what, knock(token), "403 Forbidden")
	}
}
