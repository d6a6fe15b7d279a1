package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	reflection "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

func TestHTTP(t *testing.T) {
	beside(t)
	s := shared(t)
	// As curl -d sends it.
	sb := s.json("POST", "/v1/sandboxes", "{}", "Content-Type", "application/x-www-form-urlencoded")
	b := s.own(&airlockv1.Sandbox{Id: sb["id"].(string)})
	equal(t, "fields", fmt.Sprintln(sb["state"], sb["template"], sb["worker"], sb["memory_mib"], sb["wake_on_use"]), fmt.Sprintln("RUNNING base", s.worker(sb["worker"].(string)).GetName(), "512 true"))
	if vmm := sb["vmm"]; vmm != "qemu" && vmm != "firecracker" || inLab && vmm != os.Getenv("AIRLOCK_VMM") {
		t.Errorf("vmm is %v", vmm)
	}

	out := s.json("POST", b.path("/exec"), `{"command": "echo out; echo err >&2; exit 3"}`)
	equal(t, "exec", fmt.Sprintf("%v %q %q %v %v", out["exit_code"], out["stdout"], out["stderr"], out["timed_out"], out["truncated"]), `3 "out\n" "err\n" false false`)
	equal(t, "argv", s.json("POST", b.path("/exec"), "\uFEFF"+`{"argv": ["echo", "$HOME"]}`+"\r\n")["stdout"], any("$HOME\n"))

	const label = `it's "quoted"; DROP TABLE sandboxes; --`
	patched := s.json("PATCH", b.path(""), `{"labels": {"note": `+string(must(json.Marshal(label))(t))+`}, "ttl": "3600s"}`)
	if patched["expire_time"] == nil {
		t.Error("the deadline was not set")
	}
	equal(t, "untouched deadline", s.json("PATCH", b.path(""), `{"wake_on_use": false}`)["expire_time"], patched["expire_time"])
	equal(t, "wake_on_use", s.json("GET", b.path(""), "")["wake_on_use"], any(false))
	count := func(query string) int {
		return len(s.json("GET", "/v1/sandboxes?label="+url.QueryEscape("note="+label)+query, "")["sandboxes"].([]any))
	}
	equal(t, "matches", fmt.Sprint(count(""), count("&state=running"), count("&state=FAILED"), count("&label=a=b")), "1 1 0 0")

	s.json("DELETE", b.path(""), "")
	equal(t, "status after delete", s.http("GET", b.path(""), "").status, http.StatusNotFound)
	equal(t, "exec after delete", s.http("POST", b.path("/exec"), `{"command": "true"}`).status, http.StatusNotFound)
}

func TestBadRequests(t *testing.T) {
	beside(t)
	b := newBox(t)
	for _, c := range []struct {
		method, path, body string
		status             int
		words              string
	}{
		{"POST", "/v1/sandboxes", `{"template": "nope"}`, 404, "choose from: base"},
		{"POST", "/v1/sandboxes", `{"template": "a\u0000b"}`, 404, "no template"},
		{"POST", "/v1/sandboxes", `{"cpus": 0}`, 400, "cpus"},
		{"POST", "/v1/sandboxes", `{"cpus": 9999}`, 400, "32"},
		{"POST", "/v1/sandboxes", `{"memory_mib": 0}`, 400, "memory_mib"},
		{"POST", "/v1/sandboxes", `{"memory_mib": 1e15}`, 400, "1e15"},
		{"POST", "/v1/sandboxes", `{"disk_mib": -1}`, 400, "disk_mib"},
		{"POST", "/v1/sandboxes", `{"disk_mib": 99999999}`, 400, "1048576"},
		{"POST", "/v1/sandboxes", `{"ttl": "0s"}`, 400, "ttl"},
		{"POST", "/v1/sandboxes", `{"env": {"A=B": "c"}}`, 400, "env"},
		{"POST", "/v1/sandboxes", `{"env": {"A": "b\u0000c"}}`, 400, "NUL"},
		{"POST", "/v1/sandboxes", `{"labels": {"a": "\u0000"}}`, 400, "labels"},
		{"POST", "/v1/sandboxes", `{"idle_pause": "-1s"}`, 400, "idle_pause"},
		{"POST", "/v1/sandboxes", `{"checkpoint_interval": "1s"}`, 400, "at least 5s"},
		{"POST", "/v1/sandboxes", `{"checkpoints_kept": 21}`, 400, "20"},
		{"POST", "/v1/sandboxes", `{"from_snapshot": "a\u0000b"}`, 404, "no snapshot"},
		{"POST", "/v1/sandboxes", `{"boot_from_disk": true}`, 400, "needs a snapshot"},
		{"POST", "/v1/sandboxes/nope/suspend", "", 404, "no sandbox"},
		{"POST", b.path("/resume"), `{"boot_from_disk": true}`, 409, "only a suspended one"},
		{"POST", b.path("/fork"), `{"count": 0}`, 400, "count"},
		{"POST", b.path("/fork"), `{"count": 101}`, 400, "100"},
		{"POST", b.path("/fork"), `{"env": {"A": "b\u0000c"}}`, 400, "NUL"},
		{"POST", b.path("/rollback"), `{}`, 400, "snapshot"},
		{"POST", b.path("/rollback"), `{"snapshot": "nope"}`, 404, "snapshot ls"},
		{"POST", b.path("/snapshots"), `{"name": "a b"}`, 400, "letters, digits"},
		{"POST", b.path("/snapshots"), `{"name": "snap-mine"}`, 400, "not starting with"},
		{"DELETE", "/v1/snapshots/nope", "", 404, "no snapshot"},
		{"POST", "/v1/sandboxes", `{"memory": 512}`, 400, `unknown field "memory"`},
		{"POST", "/v1/sandboxes", `{"cpus": `, 400, "not valid JSON"},
		{"POST", "/v1/sandboxes", `{} {"cpus": 2}`, 400, "not valid JSON"},
		{"POST", "/v1/sandboxes", `[]`, 400, "["},
		{"POST", "/v1/sandboxes?cpus=2", `{}`, 400, "not in the query"},
		{"POST", "/v1/sandboxes", `"` + strings.Repeat("a", 4<<20) + `"`, 413, "at most"},
		{"GET", "/v1/sandboxes/nope", "", 404, "airlock ls"},
		{"GET", "/v1/sandboxes/%00", "", 404, "no sandbox"},
		{"GET", "/v1/sandboxes/%ff", "", 400, "UTF-8"},
		{"GET", "/v1/sandboxes?lable=a=b", "", 400, "lable"},
		{"GET", "/v1/sandboxes?label=a", "", 400, "KEY=VALUE"},
		{"GET", "/v1/sandboxes?page_token=x", "", 400, "page_token"},
		{"DELETE", "/v1/sandboxes/nope", "", 404, "no sandbox"},
		{"PATCH", b.path(""), `{"cpus": 2}`, 400, "cannot be changed"},
		{"PATCH", b.path(""), `{"expire_time": "2001-01-01T00:00:00Z"}`, 400, "future"},
		{"POST", "/v1/sandboxes/nope/exec", `{"command": "true"}`, 404, "no sandbox"},
		{"POST", b.path("/exec"), `{}`, 400, "command, argv"},
		{"POST", b.path("/exec"), `{"command": "a", "argv": ["b"]}`, 400, "only one"},
		{"POST", b.path("/exec"), `{"command": "a", "timeout": "-1s"}`, 400, "timeout"},
		{"POST", b.path("/exec"), `{"command": "a", "user": "nobody2"}`, 400, "no user"},
		{"POST", b.path("/exec"), `{"command": "a", "cwd": "/nope"}`, 400, "no folder"},
		{"POST", b.path("/exec"), `{"argv": ["echo", "` + strings.Repeat("a", 200_000) + `"]}`, 413, "put it in a file"},
		{"PUT", "/v1/pools/nope", `{"size": 1}`, 404, "no template"},
		{"PUT", "/v1/pools/base", `{}`, 400, "size"},
		{"PUT", "/v1/pools/base", `{"size": 100000}`, 400, "1000"},
		{"PUT", "/v1/sandboxes", "", 405, "does not take PUT"},
		{"GET", "/v2", "", 404, "no route"},
	} {
		a := b.http(c.method, c.path, c.body)
		var e struct {
			Message string
			Details []struct{ Metadata struct{ Outcome string } }
		}
		if json.Unmarshal([]byte(a.body), &e) != nil || a.status != c.status || !strings.Contains(e.Message, c.words) ||
			len(e.Details) != 1 || e.Details[0].Metadata.Outcome != "refused" {
			t.Errorf("%s %s %.60s: got %d %.300s, want a refusal with %d and %q", c.method, c.path, c.body, a.status, a.body, c.status, c.words)
		}
	}

	req := new(airlockv1.CreateSandboxRequest)
	req.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	_, err := b.Client.CreateSandbox(b.ctx, req)
	wantError(t, err, apierr.Invalid, "does not know")
}

func (s *stack) dial() *grpc.ClientConn {
	scheme, address, _ := strings.Cut(s.Access.URL, "://")
	transport := map[string]credentials.TransportCredentials{"http": insecure.NewCredentials(), "https": credentials.NewTLS(composeTLS)}[scheme]
	conn := must(grpc.NewClient(address, grpc.WithTransportCredentials(transport)))(s.t)
	s.t.Cleanup(func() { conn.Close() })
	return conn
}

func publicMethods() (names []string) {
	protoregistry.GlobalFiles.RangeFilesByPackage("airlock.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				names = append(names, fmt.Sprintf("/%s/%s", service.FullName(), service.Methods().Get(j).Name()))
			}
		}
		return true
	})
	return names
}

func TestOnlyHealthAnswersWithoutAKey(t *testing.T) {
	s := shared(t)
	conn := s.dial()
	methods := append(publicMethods(), reflection.ServerReflection_ServerReflectionInfo_FullMethodName,
		"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", "/airlock.fleet.v1.DirectoryService/Locate")
	for _, authorization := range []string{"", "Bearer ", "Bearer airlock_0", "Basic " + s.Access.APIKey, s.Access.APIKey} {
		ctx := metadata.AppendToOutgoingContext(s.ctx, "authorization", authorization, "airlock-tenant", "default")
		for _, method := range methods {
			equal(t, method, status.Code(conn.Invoke(ctx, method, &emptypb.Empty{}, &emptypb.Empty{})), codes.Unauthenticated)
		}
		for _, path := range []string{"/", "/v1/sandboxes", "/v1/pools", "/v1/sandboxes/x/files?path=/", "/healthz/../v1/pools"} {
			equal(t, path, s.http("GET", path, "", "Authorization", authorization).status, http.StatusUnauthorized)
		}
	}
	health := must(grpc_health_v1.NewHealthClient(conn).Check(s.ctx, &grpc_health_v1.HealthCheckRequest{}))(t)
	equal(t, "gRPC health", health.Status, grpc_health_v1.HealthCheckResponse_SERVING)
	equal(t, "HTTP health", s.http("GET", "/healthz", "", "Authorization", "").status, http.StatusOK)
}

func TestReflection(t *testing.T) {
	s := shared(t)
	ctx := metadata.AppendToOutgoingContext(s.ctx, "authorization", "Bearer "+s.Access.APIKey)
	stream := must(reflection.NewServerReflectionClient(s.dial()).ServerReflectionInfo(ctx))(t)
	check(t, stream.Send(&reflection.ServerReflectionRequest{MessageRequest: &reflection.ServerReflectionRequest_ListServices{}}))
	listed := must(stream.Recv())(t).GetListServicesResponse().Service
	for _, method := range publicMethods() {
		service := strings.Split(method, "/")[1]
		if !slices.ContainsFunc(listed, func(s *reflection.ServiceResponse) bool { return s.Name == service }) {
			t.Errorf("%s is not listed", service)
		}
		check(t, stream.Send(&reflection.ServerReflectionRequest{MessageRequest: &reflection.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: service}}))
		if len(must(stream.Recv())(t).GetFileDescriptorResponse().GetFileDescriptorProto()) == 0 {
			t.Errorf("%s is not described", service)
		}
	}
}
