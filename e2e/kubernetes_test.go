package e2e

import (
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/airlock/airlock/pkg/testenv"
)

// cluster is Kubernetes' control plane in the test's own network, and nodes in containers.
type cluster struct {
	*testenv.Cluster
	t     *testing.T
	nodes []computer
}

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	return must(c.Try("", "kubectl", args...))(c.t)
}

func startCluster(t *testing.T) *cluster {
	c := &cluster{Cluster: testenv.StartCluster(t, ownAddress, "node-1", "node-2"), t: t}
	common := []string{"--kubeconfig", c.Dir + "/admin", "--leader-elect=false", "--secure-port=0"}
	c.Start("kube-controller-manager", append(common, "--root-ca-file", c.CAFile)...)
	c.Start("kube-scheduler", common...)
	resolver := &dns.Server{PacketConn: must(net.ListenPacket("udp", ownAddress+":53"))(t), Handler: c}
	go func() { _ = resolver.ActivateAndServe() }()
	t.Cleanup(func() {
		_ = resolver.Shutdown()
		if t.Failed() {
			c.describe()
		}
	})
	return c
}

// ServeDNS stands in for CoreDNS, which has no package that reads today's API.
func (c *cluster) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	q, reply := query.Question[0], new(dns.Msg).SetReply(query)
	reply.Authoritative = true
	service, ours := strings.CutSuffix(q.Name, ".default.svc.cluster.local.")
	if ours && q.Qtype == dns.TypeA {
		address, err := c.Try("", "kubectl", "get", "service", service, "-o", "jsonpath={.spec.clusterIP}")
		ours = err == nil
		header := dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET}
		reply.Answer = []dns.RR{&dns.A{Hdr: header, A: net.ParseIP(address)}}
	}
	if !ours {
		reply.Rcode, reply.Answer = dns.RcodeNameError, nil
	}
	_ = w.WriteMsg(reply)
}

func (c *cluster) describe() {
	for _, args := range []string{
		"get pods,nodes -o wide",
		"get events --field-selector type=Warning",
		"logs --selector app.kubernetes.io/name=airlock --all-containers --prefix --tail 12 --ignore-errors",
	} {
		out, err := c.Try("", "kubectl", strings.Fields(args)...)
		c.t.Logf("%s\n%v", out, err)
	}
	for _, node := range c.nodes {
		out, _ := exec.Command("docker", "logs", "--tail", "15", node.name).CombinedOutput()
		c.t.Logf("%s:\n%s", node.name, out)
	}
}

// addNode gives it the images, since there is no registry.
func (c *cluster) addNode() computer {
	t, number := c.t, len(c.nodes)+1
	flags := []string{"--init", "--volume", "/var/lib", "--volume", c.Bin + ":/kubernetes:ro", "--volume", c.Dir + ":/cluster:ro"}
	node := startComputer(t, fmt.Sprint("node-", number), 10+number, flags, "airlock-test-node",
		"/tools/node", podNetwork(number), ownAddress)
	c.nodes = append(c.nodes, node)
	eventually(t, "its containerd is up", func() bool { _, err := node.try("ctr version"); return err == nil })
	images := "airlock airlock-worker airlock-test-pause " + strings.Join(includedImages(), " ")
	loaded := finish(t, exec.Command("sh", "-c",
		"docker save "+images+" | docker exec -i "+node.name+" ctr --namespace k8s.io images import -"))
	equal(t, loaded.stderr, loaded.status, 0)
	for i, other := range c.nodes[:number-1] {
		node.sh(fmt.Sprintf("ip route add %s via %s", podNetwork(i+1), other.address))
		other.sh(fmt.Sprintf("ip route add %s via %s", podNetwork(number), node.address))
	}
	eventually(t, "it has a worker's label", func() bool {
		_, err := c.Try("", "kubectl", "label", "node", node.name, "airlock/worker=true")
		return err == nil
	})
	return node
}

func podNetwork(node int) string { return fmt.Sprintf("10.244.%d.0/24", node) }

// includedImages are those of Postgres, NATS and the store.
func includedImages() []string {
	return []string{os.Getenv("AIRLOCK_POSTGRES_IMAGE"), os.Getenv("AIRLOCK_NATS_IMAGE"), os.Getenv("AIRLOCK_S3_IMAGE")}
}

// prepare does what a cluster's own provisioner would, and lets the fleet reach the mock hosts.
func (c *cluster) prepare(node computer) (values string) {
	for name, size := range map[string]string{"postgres": "10Gi", "store": "50Gi"} {
		node.sh("install -d -o 65534 /var/lib/volumes/" + name)
		must(c.Try(fmt.Sprintf(`{"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": %q}, "spec": {
			"capacity": {"storage": %q}, "accessModes": ["ReadWriteOnce"], "local": {"path": "/var/lib/volumes/%[1]s"},
			"claimRef": {"namespace": "default", "name": "own-airlock-%[1]s-0"},
			"nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [
				{"key": "kubernetes.io/hostname", "operator": "In", "values": [%[3]q]}]}]}}}}`, name, size, node.name),
			"kubectl", "create", "-f", "-"))(c.t)
	}
	c.kubectl("create", "secret", "generic", "mock-ca", "--from-literal", "ca.pem="+string(mocks.RootPEM()))
	env := map[string]string{"AIRLOCK_FIRECRACKER_DOWNLOAD": "false", "AWS_EC2_METADATA_DISABLED": "true"}
	for _, setting := range mocks.Settings[:2] {
		name, value, _ := strings.Cut(setting, "=")
		env[name] = value
	}
	type object = map[string]any
	images := includedImages()
	return files(c.t, "values.json", jsonOf(c.t, object{
		"env": env, "egressCASecret": "mock-ca",
		"postgres": object{"image": images[0]}, "nats": object{"image": images[1]}, "store": object{"image": images[2]},
		// The first node may have only two cores.
		"worker": object{"resources": object{"requests": object{"cpu": "100m"}}},
	})) + "/values.json"
}

func (c *cluster) helm(args ...string) {
	c.t.Helper()
	must(c.Try("", "helm", append(args, "--wait", "--timeout", "5m")...))(c.t)
}

// connect goes through a node, which has the Service's rules.
func (c *cluster) connect() *stack {
	t := c.t
	secret := func(key string) string {
		encoded := c.kubectl("get", "secret", "airlock-keys", "-o", fmt.Sprintf("go-template={{index .data %q}}", key))
		return string(must(base64.StdEncoding.DecodeString(encoded))(t))
	}
	port := c.kubectl("get", "service", "airlock-gateway", "-o", "jsonpath={.spec.ports[0].nodePort}")
	return connectTo(t, c.nodes[0].address+":"+port, secret("ca.pem"), secret("operator.key"))
}

func (c *cluster) awaitPods() {
	c.t.Helper()
	for workload := range strings.FieldsSeq(c.kubectl("get", "deployments,statefulsets,daemonsets", "-o", "name")) {
		c.kubectl("rollout", "status", "--timeout", "5m", workload)
	}
}

const killWorker = `kill -KILL $(grep -lzx worker $(grep -lx airlockd /proc/[0-9]*/comm |
	sed s/comm/cmdline/) | cut -d/ -f3)`

func TestKubernetes(t *testing.T) {
	inSuite(t, "kubernetes")
	serveTheWitness(t)
	c := startCluster(t)
	first := c.addNode()
	release := []string{
		"airlock", "../deployments/helm", "--values", c.prepare(first),
		"--set", "gateway.service.type=NodePort", "--set", "gateway.hosts={" + first.address + "}",
	}
	c.helm(append([]string{"install"}, release...)...)
	s := c.connect()
	s.awaitReadyWorkers(1)
	s.ok("pool", "set", "base", "0")
	s.build("app", "--dockerfile", files(t, "Dockerfile", "FROM base\nRUN echo built >/built\n"))
	w := newWitness(s, "--template", "app")
	first.wantVMsUnder(c.kubectl("get", "pods", "--selector", "app.kubernetes.io/component=worker",
		"-o", "jsonpath={.items[0].status.containerStatuses[0].containerID}")[len("containerd://"):] + "/airlock-")

	first.sh(killWorker)
	w.isWhole("after its worker's crash")

	s.ok("secret", "rotate-master-key")
	c.helm(append([]string{"upgrade", "--set", "env.AIRLOCK_LOG_FORMAT=json"}, release...)...)
	w.isWhole("after an upgrade, with no other node")

	for pod := range strings.FieldsSeq(c.kubectl("get", "pods", "-o", "name")) {
		c.kubectl("delete", "--ignore-not-found", pod)
		c.awaitPods()
		w.isWhole("without " + pod)
	}

	// One that is told to stop before it has adopted its VMs.
	first.sh(killWorker)
	c.kubectl("delete", "pods", "--selector", "app.kubernetes.io/component=worker")
	w.isWhole("after its worker's crash and its pod's end")

	c.addNode()
	s.awaitReadyWorkers(2)
	c.kubectl("label", "node", first.name, "airlock/worker-")
	eventually(t, "it has moved", func() bool { return strings.HasPrefix(w.worker(), "node-2-") })
	w.isWhole("on a node that joined later")

	c.helm("uninstall", "airlock")
	c.helm(append([]string{"install"}, release...)...)
	w.stack = c.connect()
	w.isWhole("after an uninstall and an install")
	w.want("cat /built", "built")
}
