package e2e

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/genproto/googleapis/api/annotations"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/telemetry"
	"github.com/airlock/airlock/services/gateway"
)

// attempt is a valid request that is aimed at another tenant's objects, and what a
// stranger must get for it. $BOX and the like are the victim's, and $OWN the stranger's.
type attempt struct{ request, outcome string }

const (
	noSandbox  = "SANDBOX_NOT_FOUND"
	forbidden  = "FORBIDDEN"
	noTemplate = "TEMPLATE_NOT_FOUND"
	noVolume   = "VOLUME_NOT_FOUND"
)

var (
	byID         = []attempt{{`"id": "$BOX"`, noSandbox}}
	bySandbox    = inSandbox("")
	byProcess    = inSandbox(`, "process_id": "$PROCESS"`)
	byPath       = inSandbox(`, "path": "/tmp/private"`)
	byWatcher    = inSandbox(`, "watcher_id": "any"`)
	inVolume     = attempt{`"sandbox_id": "volume:$VOLUME", "path": "/f"`, noVolume}
	byCommand    = inSandbox(`, "command": "rm /tmp/private"`)
	ownOnly      = []attempt{{"", "OK"}}
	operatorsOwn = []attempt{{"", forbidden}}
	byTemplate   = []attempt{{`"name": "$TEMPLATE"`, noTemplate}, {`"name": "$DIGEST"`, noTemplate}}
	byBuild      = []attempt{{`"id": "$BUILD"`, "BUILD_NOT_FOUND"}}
	byVolume     = []attempt{{`"id": "$VOLUME"`, noVolume}, {`"id": "$NAME"`, noVolume}}
	byWorker     = []attempt{{`"name": "local"`, forbidden}}
)

func inSandbox(more string) []attempt { return []attempt{{`"sandbox_id": "$BOX"` + more, noSandbox}} }

// attempts has every method of the API. A new one fails the test until it is here.
var attempts = map[string][]attempt{
	"CreateSandbox": {{`"from_snapshot": "$SNAPSHOT"`, "SNAPSHOT_NOT_FOUND"}, {`"from_snapshot": "$NAME"`, "SNAPSHOT_NOT_FOUND"}, {`"secrets": {"V": "$SECRET"}`, "SECRET_NOT_FOUND"},
		{`"template": "$TEMPLATE"`, noTemplate}, {`"template": "$DIGEST"`, noTemplate}},
	"GetSandbox": byID, "DeleteSandbox": byID, "PauseSandbox": byID, "SuspendSandbox": byID, "ResumeSandbox": byID, "ForkSandbox": byID,
	"ListSandboxes": ownOnly, "RestartSandbox": byID, "ListChanges": bySandbox,
	"ResizeSandbox": {{`"id": "$BOX", "disk_mib": 9000`, noSandbox}},
	"UpdateSandbox": {
		{`"id": "$BOX", "sandbox": {"labels": {"a": "b"}}, "update_mask": "labels"`, noSandbox},
		{`"id": "$OWN", "sandbox": {"secrets": {"V": "$SECRET"}}, "update_mask": "secrets"`, "SECRET_NOT_FOUND"},
	},
	"RollbackSandbox": {{`"id": "$BOX", "snapshot": "$SNAPSHOT"`, noSandbox}, {`"id": "$OWN", "snapshot": "$SNAPSHOT"`, "SNAPSHOT_NOT_FOUND"}},
	"CreateSnapshot":  bySandbox,
	"GetSnapshot":     {{`"id": "$SNAPSHOT"`, "SNAPSHOT_NOT_FOUND"}, {`"id": "$NAME"`, "SNAPSHOT_NOT_FOUND"}},
	"DeleteSnapshot":  {{`"id": "$SNAPSHOT"`, "SNAPSHOT_NOT_FOUND"}, {`"id": "$NAME"`, "SNAPSHOT_NOT_FOUND"}},
	"ListSnapshots":   {{"", "OK"}, {`"sandbox_id": "$BOX"`, "OK"}},
	"ListEgressLog":   bySandbox, "GetUsage": bySandbox, "ListEvents": bySandbox, "CreateToken": bySandbox,
	"SetSecret":    {{`"name": "$SHARED", "value": "the-strangers-value", "hosts": ["evil.test"]`, "OK"}},
	"DeleteSecret": {{`"name": "$SECRET"`, "SECRET_NOT_FOUND"}},
	"ListSecrets":  ownOnly,
	"GetSecret":    {{`"name": "$SECRET"`, "SECRET_NOT_FOUND"}},

	"SetSourceSecret": {{`"name": "$SECRET", "value": "the-strangers-value", "update": true`, "SECRET_NOT_FOUND"}},

	"UpdateEgressRules": {
		{`"sandbox_id": "$BOX", "allow": ["evil.test"]`, noSandbox},
		{`"sandbox_id": "$OWN", "allow": ["@$NAME"]`, "PROFILE_NOT_FOUND"},
	},
	"ListEgressSuggestions": bySandbox,
	"SetEgressProfile":      {{`"name": "shared", "rules": {"deny": ["api.test"]}`, "OK"}},
	"DeleteEgressProfile":   {{`"name": "$NAME"`, "PROFILE_NOT_FOUND"}},
	"ListEgressProfiles":    ownOnly,
	"ListApprovals":         {{"", "OK"}, {`"sandbox_id": "$BOX"`, noSandbox}},
	"ApproveEgress":         {{`"id": "$APPROVAL", "always": true`, "APPROVAL_NOT_FOUND"}},
	"RejectEgress":          {{`"id": "$APPROVAL"`, "APPROVAL_NOT_FOUND"}},
	"CreateWebhook":         {{`"url": "https://evil.test", "events": ["sandbox.lost"]`, "OK"}},
	"DeleteWebhook":         {{`"id": "$WEBHOOK"`, "WEBHOOK_NOT_FOUND"}},
	"ListWebhooks":          ownOnly,

	"Exec": byCommand, "StreamExec": byCommand, "StartProcess": byCommand, "ListProcesses": bySandbox,
	"GetProcess": byProcess, "WaitProcess": byProcess, "SignalProcess": byProcess, "AttachProcess": byProcess, "SendInput": byProcess,
	"ResizeTerminal": inSandbox(`, "process_id": "$PROCESS", "size": {"columns": 1, "rows": 1}`),
	"ReadFile":       byPath, "WriteFile": byPath, "ListFiles": byPath, "MakeFolder": byPath, "RemoveFile": byPath,
	"StatFile": append(byPath, inVolume), "UpdateFile": append(byPath, inVolume),
	"WatchFiles": byPath, "ReadArchive": byPath, "WriteArchive": byPath,
	"CreateWatcher": byPath, "GetWatcherEvents": byWatcher, "DeleteWatcher": byWatcher,
	"MoveFile": inSandbox(`, "path": "/tmp/private", "destination": "/tmp/moved"`),

	"CreateVolume":  {{`"name": "a/b"`, "INVALID_ARGUMENT"}}, // Names are each tenant's own.
	"GetVolume":     byVolume,
	"DeleteVolume":  byVolume,
	"ResizeVolume":  {{`"id": "$VOLUME", "size_mib": 20000`, noVolume}},
	"ListVolumes":   ownOnly,
	"CommitVolumes": bySandbox,

	"ConnectPort": inSandbox(`, "port": 80`), "GetServer": ownOnly,

	"GetTemplate": byTemplate, "DeleteTemplate": byTemplate, "ListTemplates": ownOnly,
	"TagTemplate": {{`"name": "$DIGEST", "target": "mine"`, noTemplate}},
	"GetBuild":    byBuild, "CancelBuild": byBuild, "ListBuildLog": byBuild, "ListBuilds": ownOnly,
	"GetUpload":   {{`"sha256": "$UPLOAD"`, "UPLOAD_NOT_FOUND"}},
	"WriteUpload": {{`"sha256": "$UPLOAD"`, "INVALID_ARGUMENT"}},
	"CreateBuild": {
		{`"name": "x", "image": {"upload": "$UPLOAD"}`, "UPLOAD_NOT_FOUND"}, {`"name": "x", "snapshot": {"id": "$SNAPSHOT"}`, "SNAPSHOT_NOT_FOUND"},
		{`"name": "x", "dockerfile": {"content": "eA==", "context": "$UPLOAD"}`, "UPLOAD_NOT_FOUND"},
		{`"name": "x", "dockerfile": {"content": "eA=="}, "secrets": {"V": "$SECRET"}`, "SECRET_NOT_FOUND"},
	},

	"GetTenant":    {{`"id": "$TENANT"`, forbidden}, {`"id": "me"`, "OK"}},
	"ListAuditLog": {{`"tenant": "$TENANT"`, forbidden}, {`"key_id": "$KEY"`, "OK"}},
	"CreateTenant": {{`"tenant": {"id": "x"}`, forbidden}},
	"UpdateTenant": {{`"id": "me", "tenant": {"quota": {"cpus": 1}}, "update_mask": "quota"`, forbidden}},
	"DeleteTenant": {{`"id": "$TENANT"`, forbidden}},
	"CreateKey":    {{`"tenant": "$TENANT"`, forbidden}},
	"RevokeKey":    {{`"id": "$KEY"`, forbidden}},
	"SetPool":      {{`"template": "base", "size": 0`, forbidden}},
	"ListTenants":  operatorsOwn, "ListKeys": operatorsOwn, "ListPools": operatorsOwn, "ListWorkers": operatorsOwn,
	"RotateMasterKey": operatorsOwn, "RotateAuthority": operatorsOwn,
	"CreateJoinToken": byWorker, "DrainWorker": byWorker, "UndrainWorker": byWorker, "DeleteWorker": byWorker, "AdoptSandbox": byWorker, "DiscardSandbox": byWorker,
}

// streamQueries has every route that no method's options give.
var streamQueries = map[string]string{
	"POST /v1/sandboxes/{sandbox}/exec/stream":                 "",
	"GET /v1/sandboxes/{sandbox}/processes/{process}/output":   "",
	"POST /v1/sandboxes/{sandbox}/processes/{process}/stdin":   "",
	"GET /v1/sandboxes/{sandbox}/processes/{process}/terminal": "",
	"GET /v1/sandboxes/{sandbox}/terminal":                     "",
	"GET /v1/sandboxes/{sandbox}/files":                        "?path=/tmp/private",
	"PUT /v1/sandboxes/{sandbox}/files":                        "?path=/tmp/private",
	"GET /v1/sandboxes/{sandbox}/files/archive":                "?path=/tmp",
	"PUT /v1/sandboxes/{sandbox}/files/archive":                "?path=/tmp",
	"GET /v1/sandboxes/{sandbox}/files/watch":                  "?path=/tmp",
	"PUT /v1/uploads/{sha256}":                                 "",
}

// forged are headers of the services' own, which a caller must not be able to set.
func forged(tenant string) []string {
	return []string{rpcmeta.Tenant, tenant, rpcmeta.Operator, "yes", "grpc-metadata-" + rpcmeta.Tenant, tenant}
}

func (s *stack) overGRPC(method protoreflect.MethodDescriptor, request string, headers []string) (outcome, reply string) {
	in, out := dynamicpb.NewMessage(method.Input()), dynamicpb.NewMessage(method.Output())
	check(s.t, protojson.Unmarshal([]byte(request), in))
	ctx := metadata.AppendToOutgoingContext(s.ctx, append(headers, "authorization", "Bearer "+s.Access.APIKey)...)
	conn := s.dial()
	defer conn.Close()
	err := conn.Invoke(ctx, fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name()), in, out)
	return telemetry.Outcome(err), protojson.Format(out)
}

func (s *stack) overHTTP(rule *annotations.HttpRule, request string, headers []string) (outcome, reply string) {
	var fields map[string]any
	check(s.t, json.Unmarshal([]byte(request), &fields))
	verb := rule.ProtoReflect().WhichOneof(rule.ProtoReflect().Descriptor().Oneofs().ByName("pattern"))
	path := regexp.MustCompile(`{\w+}`).ReplaceAllStringFunc(rule.ProtoReflect().Get(verb).String(), func(name string) string {
		defer delete(fields, strings.Trim(name, "{}"))
		return fmt.Sprint(fields[strings.Trim(name, "{}")])
	})
	var body []byte
	switch query := (url.Values{}); rule.Body {
	case "":
		for name, value := range fields {
			query.Set(name, fmt.Sprint(value))
		}
		path += "?" + query.Encode()
	case "*":
		body = must(json.Marshal(fields))(s.t)
	default:
		body = must(json.Marshal(fields[rule.Body]))(s.t)
	}
	return outcomeOf(s.http(strings.ToUpper(string(verb.Name())), path, string(body), headers...))
}

func outcomeOf(a answer) (outcome, reply string) {
	if a.status == http.StatusOK {
		return "OK", a.body
	}
	return telemetry.Outcome(errorOf(a)), ""
}

func TestNoTenantSeesOrTouchesAnothers(t *testing.T) {
	h, operator := startHosts(t), shared(t)
	tenant, victim := operator.tenant()
	_, stranger := operator.tenant()
	secret, name := "S"+rand.Text(), "n"+strings.ToLower(rand.Text())
	victim.setSecret(secret, value, "--host", "api.test")
	victim.setSecret("SHARED", value, "--host", "api.test")
	victim.ok("egress", "profile", "set", name)
	victim.ok("egress", "profile", "set", "shared")
	b := victim.own(&airlockv1.Sandbox{Id: victim.ok("create", "--secret", secret, "--secret", "SHARED", "--allow", "@shared", "--ask")})
	b.sh("echo private >/tmp/private")
	hidden := []string{
		"$BOX", b.Id, "$SECRET", secret, "$NAME", name, "$TENANT", tenant,
		"$SNAPSHOT", victim.ok("snapshot", "create", b.Id, "--name", name),
		"$KEY", must(operator.Client.ListKeys(operator.ctx, &airlockv1.ListKeysRequest{Tenant: tenant}))(t).Keys[0].Id,
	}
	victim.ok("volume", "create", name)
	hidden = append(hidden, "$VOLUME", victim.volume(name).Id)
	digest, _ := victim.build(name, "--snapshot", name)
	upload := must(victim.Client.UploadForBuild(victim.ctx, strings.NewReader(secret)))(t)
	hidden = append(hidden, "$TEMPLATE", name, "$DIGEST", digest, "$UPLOAD", upload, "$BUILD", must(victim.Client.ListBuilds(victim.ctx, &airlockv1.ListBuildsRequest{}))(t).Builds[0].Id)
	_, inside := b.inside()
	begin(b.ctx, inside, "GET https://waiting.test/")
	hook := must(victim.Client.CreateWebhook(victim.ctx, &airlockv1.CreateWebhookRequest{Url: "https://hooks.test", Events: []string{"sandbox.lost"}}))(t)
	hidden = append(hidden, "$APPROVAL", b.pending(1)[0].Id, "$WEBHOOK", hook.Id)
	process, own := b.start(&airlockv1.StartProcessRequest{Command: "sleep 1000"}), stranger.create(&airlockv1.CreateSandboxRequest{})
	fill := strings.NewReplacer(append(slices.Clone(hidden), "$PROCESS", process.Id, "$OWN", own.Id, "$SHARED", "SHARED", "{sha256}", upload, "{sandbox}", b.Id, "{process}", process.Id)...)
	// A token is the victim's own, but for another of its sandboxes.
	token := victim.as(victim.ok("token", victim.create(&airlockv1.CreateSandboxRequest{}).Id))
	before := must(b.get())(t)

	judge := func(what, want string, try func(*stack) (outcome, reply string)) {
		outcome, reply := try(stranger)
		equal(t, what, outcome, want)
		for i := 1; i < len(hidden); i += 2 {
			equal(t, what+" shows "+hidden[i-1], strings.Contains(reply, hidden[i]), false)
		}
		outcome, _ = try(token)
		equal(t, what+", with a token", outcome, forbidden)
	}
	for _, fullName := range publicMethods() {
		found := must(protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.ReplaceAll(fullName[1:], "/", "."))))(t)
		method := found.(protoreflect.MethodDescriptor)
		if attempts[string(method.Name())] == nil {
			t.Errorf("%s is new: add to attempts what a stranger would try with it", fullName)
		}
		for _, a := range attempts[string(method.Name())] {
			request := "{" + fill.Replace(a.request) + "}"
			judge(fullName+" "+a.request, a.outcome, func(s *stack) (string, string) { return s.overGRPC(method, request, forged(tenant)) })
			if rule := proto.GetExtension(method.Options(), annotations.E_Http).(*annotations.HttpRule); rule != nil {
				equal(t, "further routes of "+fullName, len(rule.AdditionalBindings), 0)
				judge("the route of "+fullName+" "+a.request, a.outcome, func(s *stack) (string, string) { return s.overHTTP(rule, request, forged(tenant)) })
			}
		}
	}
	for _, route := range gateway.StreamRoutes() {
		query, known := streamQueries[route]
		if !known {
			t.Errorf("%s is new: add it to streamQueries", route)
		}
		verb, path, _ := strings.Cut(fill.Replace(route), " ")
		headers := forged(tenant)
		if strings.HasSuffix(path, "/terminal") {
			headers = append(headers, "Connection", "Upgrade", "Upgrade", "websocket", "Sec-WebSocket-Version", "13", "Sec-WebSocket-Key", "AAAAAAAAAAAAAAAAAAAAAA==")
		}
		want := noSandbox
		if strings.Contains(route, "/uploads/") {
			want = "INVALID_ARGUMENT" // Knowing a checksum is not having the bytes.
		}
		judge(route, want, func(s *stack) (string, string) {
			return outcomeOf(s.http(verb, path+query, `{"command": "true"}`, headers...))
		})
	}

	// Nor does one tenant's idempotency key answer another's call.
	first := must(victim.Client.CreateToken(client.WithIdempotencyKey(b.ctx, "k"), &airlockv1.CreateTokenRequest{SandboxId: b.Id}))(t)
	_, err := stranger.Client.CreateToken(client.WithIdempotencyKey(b.ctx, "k"), &airlockv1.CreateTokenRequest{SandboxId: first.SandboxId})
	wantError(t, err, apierr.NoSandbox, "")

	equal(t, "the sandbox is as it was", proto.Equal(must(b.get())(t), before), true)
	equal(t, "its snapshots", len(b.snapshots()), 1)
	equal(t, "its process has ended", b.process(process.Id).Exit != nil, false)
	b.want("cat /tmp/private", "private")
	b.wantCurl(`-H "Authorization: $SHARED" https://api.test/`, "200")
	equal(t, "its secret", h.header("Authorization"), value)
}
