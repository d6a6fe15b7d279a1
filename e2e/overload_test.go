package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/testenv"
)

func TestAThousandCallsInProgress(t *testing.T) {
	b := newBox(t)
	process := b.start(&airlockv1.StartProcessRequest{Command: "read line; echo $line", OpenStdin: true})
	var streams []airlockv1.ProcessService_AttachProcessClient
	for range 1023 {
		req := &airlockv1.AttachProcessRequest{SandboxId: b.Id, ProcessId: process.Id}
		streams = append(streams, must(b.Client.AttachProcess(b.ctx, req))(t))
	}
	for _, stream := range streams {
		must(stream.Recv())(t)
	}
	b.json("POST", b.path("/processes/"+process.Id+"/stdin"), "hello\n")
	for _, stream := range streams {
		equal(t, "output", string(must(stream.Recv())(t).GetStdout().GetData()), "hello\n")
	}
}

func TestUnreadStreamsAreCutPastTheBudget(t *testing.T) {
	_, s := shared(t).tenant()
	b, neighbour := s.create(&airlockv1.CreateSandboxRequest{}), s.create(&airlockv1.CreateSandboxRequest{})
	// This is enough to stall a client with windows of 64 KiB, and too little to stall the guest.
	process := b.exec(&airlockv1.ExecRequest{Command: "head -c 250000 /dev/zero"}).ProcessId
	conn := s.dialWithSmallWindows()
	for range 500 {
		req := &airlockv1.AttachProcessRequest{SandboxId: b.Id, ProcessId: process}
		must(airlockv1.NewProcessServiceClient(conn).AttachProcess(s.withKey(b.ctx), req))(t)
	}
	eventually(t, "some are cut", s.hasMetALimit)
	b.want("echo small", "small")
	large := &airlockv1.ExecRequest{Command: "head -c 4000000 /dev/zero", MaxOutputBytes: new(int32(4 << 20))}
	equal(t, "the neighbour's output", len(neighbour.exec(large).Stdout), 4_000_000)
	_, err := b.try(large)
	wantError(t, err, apierr.LimitReached, "the sandbox has too much data waiting")
	check(t, conn.Close())
	eventually(t, "large answers have room again", func() bool {
		_, err := b.try(large)
		return err == nil
	})
}

func TestUnreadDownloadsDoNotEndASmallGuest(t *testing.T) {
	_, s := shared(t).tenant()
	b := s.create(&airlockv1.CreateSandboxRequest{})
	b.sh("truncate -s 1G /tmp/hole")
	files := airlockv1.NewFileServiceClient(s.dialWithSmallWindows())
	for range 500 {
		must(files.ReadFile(s.withKey(b.ctx), &airlockv1.ReadFileRequest{SandboxId: b.Id, Path: "/tmp/hole"}))(t)
	}
	eventually(t, "some are cut", s.hasMetALimit)
	b.want("echo alive", "alive")
}

// dialWithSmallWindows keeps gRPC from growing its windows, and so from reading for us.
func (s *stack) dialWithSmallWindows() *grpc.ClientConn {
	onHost(s.t)
	conn := must(grpc.NewClient(strings.TrimPrefix(s.Access.URL, "http://"),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64<<10)))(s.t)
	s.t.Cleanup(func() { conn.Close() })
	return conn
}

func (s *stack) hasMetALimit() bool {
	return strings.Contains(s.ok("audit", "-n", "0"), "LIMIT_REACHED")
}

func (s *stack) withKey(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+s.Access.APIKey)
}

func TestLargeHeadsAreBoundedPerSandbox(t *testing.T) {
	startHosts(t)
	s := shared(t)
	b, neighbour := s.allowing([]string{"good.test"}), s.allowing([]string{"good.test"})
	in, _ := b.inside()
	address := b.sh("getent ahostsv4 good.test | head -n 1 | cut -d' ' -f1") + ":80"
	unfinished := "GET / HTTP/1.1\r\nHost: good.test\r\n" + strings.Repeat("a: b\r\n", 40_000)
	for range 40 {
		conn := must(in.Dial(b.ctx, "tcp", address))(t)
		defer conn.Close()
		_, _ = io.WriteString(conn, unfinished) // It fails for those that are refused.
	}
	b.logLines("too much data")
	b.wantCurl("http://good.test/", "200")
	neighbour.wantCurl("http://good.test/", "200")
}

func TestVisitorsTakeNothingFromTheTenant(t *testing.T) {
	name, s := shared(t).tenant()
	b := s.serving()
	link := s.ok("preview", b.Id, "8000", "--public")
	closed := s.ok("preview", b.Id, "7001", "--public")
	token := s.as(s.ok("token", b.Id))
	shared(t).ok("tenant", "set", name, "--requests-per-second", "4")
	var visits sync.WaitGroup
	for range 30 {
		visits.Go(func() { equal(t, "a visit", s.visit(closed).StatusCode, http.StatusBadGateway) })
	}
	equal(t, "the token's call", token.http("GET", b.path(""), "").status, http.StatusOK)
	visits.Wait()
	equal(t, "a visit", s.visit(link).StatusCode, http.StatusOK)

	refusal := string(must(io.ReadAll(s.visit(closed).Body))(t))
	contains(t, "what a visitor is told", refusal, `"detail":"try again later"`)
}

// promise sends the head of a request whose body never comes.
func (s *stack) promise(method, path string, length int64, headers ...string) net.Conn {
	conn := must(net.Dial("tcp", must(url.Parse(s.Access.URL))(s.t).Host))(s.t)
	s.t.Cleanup(func() { conn.Close() })
	head := fmt.Sprintf("%s %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n", method, path, length)
	must(io.WriteString(conn, head+strings.Join(headers, "\r\n")+"\r\n\r\n"))(s.t)
	return conn
}

// answerOn gives up well before the gateway would stop waiting for a body.
func (s *stack) answerOn(conn net.Conn) answer {
	s.t.Helper()
	check(s.t, conn.SetReadDeadline(time.Now().Add(30*time.Second)))
	resp := must(http.ReadResponse(bufio.NewReader(conn), nil))(s.t)
	defer resp.Body.Close()
	return answer{resp.StatusCode, resp.Header, string(must(io.ReadAll(resp.Body))(s.t))}
}

func TestHugeRequestsAreRefusedAtOnce(t *testing.T) {
	onHost(t)
	b := newBox(t)
	_, err := b.try(&airlockv1.ExecRequest{Argv: make([]string, 1_000_000)})
	wantError(t, err, apierr.TooLarge, "argv: a command has at most")
	many := map[string]string{}
	for i := range 200_000 {
		many[fmt.Sprint("V", i)] = ""
	}
	_, err = b.Client.StartProcess(b.ctx, &airlockv1.StartProcessRequest{SandboxId: b.Id, Command: "true", Env: many})
	wantError(t, err, apierr.Invalid, "env: the variables take")
	counting := slices.Concat([]string{"sh", "-c", "echo $#", "sh"}, make([]string, 20_000))
	equal(t, "a long command", b.exec(&airlockv1.ExecRequest{Argv: counting}).Stdout, "20000\n")

	key := b.Access.APIKey
	native, rest := []string{"Authorization: Bearer " + key}, []string{"X-API-Key: " + key}
	envd := []string{"X-Access-Token: " + key, "E2b-Sandbox-Id: " + b.Id, "Content-Type: application/json"}
	for route, headers := range map[string][]string{
		"POST /v1/sandboxes":                         native,
		"POST " + b.path("/exec/stream"):             native,
		"PUT " + b.path("/files?path=/a"):            native,
		"PUT " + b.path("/files/archive?path=/a"):    native,
		"PUT /v1/uploads/" + strings.Repeat("0", 64): native,
		"POST /sandboxes":                            rest,
		"PUT /templates/a/files/b":                   rest,
		"POST /files?path=/a":                        envd,
		"POST /filesystem.Filesystem/Stat":           envd,
		"POST /process.Process/Start":                envd,
	} {
		method, path, _ := strings.Cut(route, " ")
		a := b.answerOn(b.promise(method, path, 1<<50, headers...))
		if a.status < 400 || !strings.Contains(a.body, "at most") && !strings.Contains(a.body, "of up to") {
			t.Errorf("%s: got %d %s", route, a.status, a.body)
		}
	}
}

func TestSlowE2BUploadsLeaveRoomForOtherTenants(t *testing.T) {
	onHost(t)
	_, slow := shared(t).tenant()
	_, other := shared(t).tenant()
	const path = "/templates/a/files/b"
	// The gateway asks for the body once the upload has its room.
	begin := func(s *stack) int {
		conn := s.promise("PUT", path, 4<<30, "X-API-Key: "+s.Access.APIKey, "Expect: 100-continue")
		return s.answerOn(conn).status
	}
	got := []int{begin(slow), begin(slow), begin(slow), begin(other)}
	equal(t, "three of one tenant's, and one of another's", fmt.Sprint(got), "[100 100 429 100]")
}

func TestErrorsNameFieldAndCause(t *testing.T) {
	b := newBox(t)
	key := b.Access.APIKey
	envd := []string{"X-Access-Token", key, "E2b-Sandbox-Id", b.Id, "Content-Type", "application/json"}
	for _, c := range []struct {
		method, path, body, want string
		headers                  []string
	}{
		{"POST", "/v1/sandboxes", `{"ttl": 90}`, "ttl: want a duration", nil},
		{"PATCH", b.path(""), `{"expire_time": 5}`, "expire_time: want a time", nil},
		{"POST", b.path("/exec/stream"), `{"argv": ["sleep", 1]}`, "argv[1]: want a string", nil},
		{"POST", "/sandboxes", `{"timeout": "90"}`, "timeout: want a", []string{"X-API-Key", key}},
		{"POST", "/process.Process/SendInput", `{"process": 7}`, "process: want an object", envd},
		{"GET", "/v1/sandboxes", "", "U+200B", []string{"Authorization", "Bearer \u200b" + key}},
	} {
		contains(t, c.path+" "+c.body, b.http(c.method, c.path, c.body, c.headers...).body, c.want)
	}

	saved := "\uFEFF" + key
	equal(t, "over HTTP", b.http("GET", b.path(""), "", "Authorization", "Bearer "+saved).status, http.StatusOK)
	equal(t, "through E2B", b.http("GET", "/sandboxes/"+b.Id, "", "X-API-Key", saved).status, http.StatusOK)
	remote := b.as(saved + "\r\n")
	must(remote.Client.GetSandbox(b.ctx, &airlockv1.GetSandboxRequest{Id: b.Id}))(t)
	contains(t, "the CLI's list", remote.ok("ls"), b.Id)
	contains(t, "the CLI's variables", remote.ok("env", "--current"), "e2b_")
}

func TestAnAnsweredCallOutlivesItsGateway(t *testing.T) {
	onHost(t)
	f := must(testenv.NewFleet(t.Context(), 1))(t)
	t.Cleanup(func() { check(t, f.Close()) })
	s := use(t, must(f.Through("gateway-1"))(t))
	gateway := f.Parts["gateway-1"]
	for i := range 3 {
		eventually(t, "the gateway serves", func() bool { return s.cli("tenant", "ls").status == 0 })
		name := fmt.Sprint("last-words-", i)
		s.json("POST", "/v1/tenants", `{"id": "`+name+`"}`)
		gateway.Stop(syscall.SIGKILL)
		check(t, gateway.Start())
		eventually(t, "the call is in the log", func() bool { return strings.Contains(s.cli("audit").stdout, name) })
		log := must(s.as(s.Access.APIKey).Client.ListAuditLog(s.ctx, &airlockv1.ListAuditLogRequest{Target: name}))(t)
		if n := len(log.Entries); n == 0 || log.Entries[0].Outcome != "OK" {
			t.Errorf("got %v", log.Entries)
		}
	}
}
