package main

import (
	"archive/zip"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/testenv"
)

const (
	// registryDelay is added to each request to the mock registry.
	registryDelay = 20 * time.Millisecond
	installs      = 20
	wheels        = 5
)

// pythonIndex is a registry that is some way off, with two plain files beside it.
type pythonIndex struct {
	files         map[string][]byte
	wheelsFetched atomic.Int64
}

func newPythonIndex() (*pythonIndex, error) {
	r := &pythonIndex{files: map[string][]byte{"/small": make([]byte, 64<<10), "/bulk": make([]byte, bulkMiB*mib)}}
	for i := range wheels {
		name := fmt.Sprint("demo", i)
		wheel, err := makeWheel(name)
		if err != nil {
			return nil, err
		}
		path := "/" + name + "-1-py3-none-any.whl"
		r.files[path] = wheel
		r.files["/simple/"+name+"/"] = []byte(`<a href="` + path + `">` + name + "</a>")
	}
	return r, nil
}

func makeWheel(name string) ([]byte, error) {
	payload := make([]byte, mib)
	rand.Read(payload)
	var wheel bytes.Buffer
	zipped := zip.NewWriter(&wheel)
	for path, text := range map[string]string{
		name + ".bin":                  string(payload),
		name + "-1.dist-info/RECORD":   "",
		name + "-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: " + name + "\nVersion: 1\n",
		name + "-1.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
	} {
		file, err := zipped.Create(path)
		if err != nil {
			return nil, err
		}
		if _, err := io.WriteString(file, text); err != nil {
			return nil, err
		}
	}
	err := zipped.Close()
	return wheel.Bytes(), err
}

// ServeHTTP has no delay under /near, and lets nothing there be cached.
func (r *pythonIndex) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	path, near := strings.CutPrefix(req.URL.Path, "/near")
	if !near {
		time.Sleep(registryDelay)
		w.Header().Set("Cache-Control", "max-age=3600")
	}
	if strings.HasSuffix(path, ".whl") {
		r.wheelsFetched.Add(1)
	}
	w.Header().Set("Content-Type", "text/html")
	w.Header().Set("Content-Length", fmt.Sprint(len(r.files[path])))
	_, _ = w.Write(r.files[path])
}

// downloads measures the download cache, on a stack of its own that has one.
func (b *bench) downloads(ctx context.Context) (err error) {
	index, err := newPythonIndex()
	if err != nil {
		return err
	}
	server, err := b.mocks.Serve(index, func(string) {})
	if err != nil {
		return err
	}
	defer server.Close()
	settings := []string{"AIRLOCK_EGRESS_CACHE=1G", "AIRLOCK_WORKER_MEMORY=32G", "AIRLOCK_WORKER_CPUS=32"}
	stack, err := testenv.NewStack(filepath.Join(b.dir, "downloads"), append(settings, b.mocks.Settings...)...)
	if err != nil {
		return err
	}
	if err := stack.Up(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, stack.Down()) }()
	if err := stack.FillPool(ctx, 0); err != nil {
		return err
	}
	var all []*airlockv1.Sandbox
	for range installs {
		rules := &airlockv1.EgressPolicy{Allow: []string{"bench.test"}}
		sb, err := stack.Client.CreateSandbox(ctx, &airlockv1.CreateSandboxRequest{Egress: rules})
		if err != nil {
			return err
		}
		all = append(all, sb)
	}
	if err := b.timeHits(ctx, stack, all[0].Id); err != nil {
		return err
	}
	if err := atOnce(installs, func(i int) error { return installWheels(ctx, stack, all[i].Id) }); err != nil {
		return err
	}
	b.report.atMost("twenty installs at once: fetches of each file", float64(index.wheelsFetched.Load())/wheels, 1)
	return each(all, func(sb *airlockv1.Sandbox) error { return removeFrom(ctx, stack, sb.Id) })
}

func installWheels(ctx context.Context, stack *testenv.Stack, sandbox string) error {
	command := fmt.Sprintf("pip install -q --timeout 300 -i https://bench.test/simple $(seq -f demo%%g 0 %d)", wheels-1)
	resp, err := stack.Client.Exec(ctx, &airlockv1.ExecRequest{SandboxId: sandbox, Command: command})
	if err == nil && resp.ExitCode != 0 {
		return fmt.Errorf("pip: %s", resp.Stderr)
	}
	return err
}

// timeHits compares hits with downloads from a host on loopback, with a native client in a sandbox's namespace.
func (b *bench) timeHits(ctx context.Context, stack *testenv.Stack, sandbox string) error {
	inside, err := stack.Inside(ctx, sandbox)
	if err != nil {
		return err
	}
	defer inside.Close()
	through := &http.Transport{DialContext: inside.Dial, TLSClientConfig: inside.TLS}
	defer through.CloseIdleConnections()
	ways := []way{{transport: through, folder: "/near"}, {transport: through}}
	for _, file := range []struct {
		name, path string
		rounds     int
	}{{"64 KiB", "/small", 1000}, {fmt.Sprint(bulkMiB, " MiB"), "/bulk", 10}} {
		times, err := takeTurns(ctx, ways, file.path, file.rounds)
		if err != nil {
			return err
		}
		near := b.report.add(file.name+" from loopback, through the gateway", "ms", times[0])
		b.report.atMost(file.name+": cache hit / from loopback", b.report.add(file.name+" from the download cache", "ms", times[1])/near, 1)
	}
	return nil
}
