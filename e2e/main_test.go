package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/guestkit"
	"github.com/airlock/airlock/pkg/mocknet"
	"github.com/airlock/airlock/pkg/testenv"
)

// patience bounds the wait for what must happen. Nothing is timed against it.
var patience = 2 * time.Minute

// inLab is set under nested emulation, where guests are ten times slower still.
var inLab = os.Getenv("AIRLOCK_TEST_LAB") != ""

var (
	sharedStack *testenv.Stack
	mocks       *mocknet.Net
)

func TestMain(m *testing.M) {
	if inLab {
		patience = 10 * time.Minute
	}
	// A shell's background jobs ignore it, and the programs under test would inherit that.
	if signal.Ignored(os.Interrupt) {
		signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	}
	dir, err := isolate()
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	code := m.Run()
	if err := stopShared(code != 0); err != nil {
		fmt.Println(err)
		code = 1
	}
	os.RemoveAll(dir)
	os.Exit(code)
}

func stopShared(failed bool) error {
	if sharedStack != nil {
		defer os.RemoveAll(sharedStack.Home)
	}
	switch {
	case len(compose) > 0:
		if logs, _ := runCompose("logs", "--tail", "15"); failed {
			fmt.Println(logs)
		}
		return composeDown()
	case sharedStack != nil:
		return sharedStack.Down()
	}
	return nil
}

// isolate cuts the tests and their stacks off from every network but the mocks',
// once all that needs one has been built.
func isolate() (dir string, err error) {
	if os.Geteuid() != 0 {
		return "", errors.New("these tests need root; `make test` uses sudo")
	}
	config, err := testenv.Config()
	if err == nil {
		_, err = guestkit.Prepare(context.Background(), config)
	}
	if err == nil {
		err = errors.Join(os.Setenv("AIRLOCK_TEST_BIN", filepath.Dir(config.Agent)), mocknet.Isolate())
	}
	if err == nil {
		dir, err = os.MkdirTemp("", "airlock-mocks-")
	}
	if err == nil {
		mocks, err = mocknet.Start(dir)
	}
	return dir, err
}

var startShared = sync.OnceValue(func() error {
	dir, err := os.MkdirTemp("", "airlock-e2e-")
	if err != nil {
		return err
	}
	if len(compose) > 0 {
		sharedStack, err = composeUp(dir)
		return err
	}
	if sharedStack, err = testenv.NewStack(dir, append([]string{"AIRLOCK_EGRESS_CACHE=256M"}, mocks.Settings...)...); err != nil {
		return err
	}
	return sharedStack.Up()
})

// stack is a running stack, as one test uses it.
type stack struct {
	*testenv.Stack
	t   *testing.T
	ctx context.Context
}

func use(t *testing.T, s *testenv.Stack) *stack {
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	t.Cleanup(cancel)
	t.Cleanup(func() {
		logs, _ := filepath.Glob(filepath.Join(s.Home, "logs", "*.log"))
		for _, path := range logs {
			if log, err := os.ReadFile(path); err == nil && t.Failed() {
				t.Logf("%s ends:\n%s", filepath.Base(path), log[max(0, len(log)-1500):])
			}
		}
	})
	return &stack{s, t, ctx}
}

// shared is for tests that harm nothing but their own sandboxes.
func shared(t *testing.T) *stack {
	t.Helper()
	check(t, startShared())
	return use(t, sharedStack)
}

// private starts a stack that the test may break.
func private(t *testing.T, settings ...string) *stack {
	t.Helper()
	s := unstarted(t, t.TempDir(), append(settings, mocks.Settings...)...)
	check(t, s.Up())
	return s
}

// beside lets a test run along with another, if it disturbs none and needs about one core.
// Only one of them may serve the mock hosts.
func beside(t *testing.T) {
	if !inLab {
		t.Parallel()
	}
}

func unstarted(t *testing.T, dir string, settings ...string) *stack {
	t.Helper()
	onHost(t)
	s := must(testenv.NewStack(dir, settings...))(t)
	t.Cleanup(func() { check(t, s.Down()) })
	return use(t, s)
}

// in is the stack for a subtest.
func (s *stack) in(t *testing.T) *stack { return use(t, s.Stack) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		check(t, err)
		return v
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.300q, want %.300q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func contains(t *testing.T, what, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) {
		t.Errorf("%s: %.600q lacks %q", what, got, want)
	}
}

func wantError(t *testing.T, err error, kind apierr.Kind, words string) {
	t.Helper()
	if !kind.Has(err) || !strings.Contains(apierr.Message(err), words) {
		t.Errorf("got %v, want %s with %q", err, kind.Reason, words)
	}
}

// eventually polls for a state that the API sends no event for.
func eventually(t *testing.T, what string, reached func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !reached(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// box is a sandbox that is deleted with its test.
type box struct {
	*stack
	*airlockv1.Sandbox
}

func (s *stack) create(req *airlockv1.CreateSandboxRequest) *box {
	s.t.Helper()
	return s.own(must(s.Client.CreateSandbox(s.ctx, req))(s.t))
}

func (s *stack) own(sb *airlockv1.Sandbox) *box {
	s.t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		if _, err := s.Client.DeleteSandbox(ctx, &airlockv1.DeleteSandboxRequest{Id: sb.Id}); err != nil && !apierr.NoSandbox.Has(err) {
			s.t.Errorf("delete %s: %v", sb.Id, err)
		}
	})
	return &box{s, sb}
}

func newBox(t *testing.T) *box {
	t.Helper()
	return shared(t).create(&airlockv1.CreateSandboxRequest{})
}

// in is the sandbox for a subtest.
func (b *box) in(t *testing.T) *box { return &box{b.stack.in(t), b.Sandbox} }

func (b *box) get() (*airlockv1.Sandbox, error) {
	return b.Client.GetSandbox(b.ctx, &airlockv1.GetSandboxRequest{Id: b.Id})
}

func (b *box) try(req *airlockv1.ExecRequest) (*airlockv1.ExecResponse, error) {
	req.SandboxId = b.Id
	return b.Client.Exec(b.ctx, req)
}

func (b *box) exec(req *airlockv1.ExecRequest) *airlockv1.ExecResponse {
	b.t.Helper()
	return must(b.try(req))(b.t)
}

// sh runs a script that must succeed, and returns its trimmed output.
func (b *box) sh(script string) string {
	b.t.Helper()
	resp := b.exec(&airlockv1.ExecRequest{Command: script})
	if resp.ExitCode != 0 {
		b.t.Fatalf("%s: status %d\n%s%s", script, resp.ExitCode, resp.Stdout, resp.Stderr)
	}
	return strings.TrimSpace(resp.Stdout)
}

func (b *box) want(script, output string) {
	b.t.Helper()
	equal(b.t, script, b.sh(script), output)
}

func (b *box) path(rest string) string { return "/v1/sandboxes/" + b.Id + rest }

type result struct {
	stdout, stderr string
	status         int
}

func (s *stack) cli(args ...string) result {
	s.t.Helper()
	return finish(s.t, s.Command(s.ctx, args...))
}

// ok runs a CLI command that must succeed, and returns its trimmed output.
func (s *stack) ok(args ...string) string {
	s.t.Helper()
	r := s.cli(args...)
	if r.status != 0 {
		s.t.Fatalf("airlock %q: status %d\n%s%s", args, r.status, r.stdout, r.stderr)
	}
	return strings.TrimSpace(r.stdout)
}

func finish(t *testing.T, cmd *exec.Cmd) result {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatal(err)
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// request sends the stack's key, unless headers (pairs of name and value) replace it.
func (s *stack) request(method, path string, body io.Reader, headers ...string) (*http.Response, error) {
	req := must(http.NewRequestWithContext(s.ctx, method, s.Access.URL+path, body))(s.t)
	req.Header.Set("Authorization", "Bearer "+s.Access.APIKey)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	return http.DefaultClient.Do(req)
}

type answer struct {
	status int
	header http.Header
	body   string
}

func (s *stack) http(method, path, body string, headers ...string) answer {
	s.t.Helper()
	resp := must(s.request(method, path, strings.NewReader(body), headers...))(s.t)
	defer resp.Body.Close()
	return answer{resp.StatusCode, resp.Header, string(must(io.ReadAll(resp.Body))(s.t))}
}

// json makes a request that must succeed, and decodes its answer.
func (s *stack) json(method, path, body string, headers ...string) (fields map[string]any) {
	s.t.Helper()
	a := s.http(method, path, body, headers...)
	if a.status != http.StatusOK {
		s.t.Fatalf("%s %s: %d %s", method, path, a.status, a.body)
	}
	check(s.t, json.Unmarshal([]byte(a.body), &fields))
	return fields
}
