package e2b

import (
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/shape"
	"github.com/airlock/airlock/pkg/template"
	"github.com/airlock/airlock/services/gateway/internal/jsonerr"
)

const readySeconds = 600

// planBuild records nothing: the id that it gives is the first half of the request, for startBuild to finish.
func (e *Edge) planBuild(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		Name, Alias        string
		Tags               []string
		CPUCount, MemoryMB *int32
		MinFreeDiskMb      int32
	}
	if err := readExactBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	req := &airlockv1.CreateBuildRequest{Id: "build-" + strings.ToLower(rand.Text()), Name: templateRef(cmp.Or(in.Name, in.Alias)), Cpus: in.CPUCount, MemoryMib: in.MemoryMB}
	for _, tag := range in.Tags {
		req.Tags = append(req.Tags, ourTag(tag))
	}
	// Tags take the place of the default one.
	if len(req.Tags) > 0 && !strings.Contains(cmp.Or(in.Name, in.Alias), ":") {
		req.Name += ":" + req.Tags[0]
	}
	if in.MinFreeDiskMb > shape.Default.DiskMiB/2 {
		req.DiskMib = new(in.MinFreeDiskMb + shape.Default.DiskMiB/2)
	}
	name, _, err := template.ParseTarget(req.Name, req.Tags...)
	half, _ := proto.Marshal(req) // Its text came from JSON.
	return http.StatusAccepted, object{
		"templateID": name, "buildID": base64.RawURLEncoding.EncodeToString(half), "public": false,
		"names": []string{name}, "aliases": []string{name}, "tags": append([]string{}, in.Tags...),
	}, err
}

func plannedBuild(r *http.Request) (*airlockv1.CreateBuildRequest, error) {
	req := new(airlockv1.CreateBuildRequest)
	if half, err := base64.RawURLEncoding.DecodeString(r.PathValue("build")); err != nil || proto.Unmarshal(half, req) != nil || req.Id == "" {
		return nil, apierr.NoBuild.New("there is no build %q", r.PathValue("build"))
	}
	return req, nil
}

func (e *Edge) startBuild(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		FromImage, FromTemplate, StartCmd, ReadyCmd string
		FromImageRegistry                           map[string]string
		Force                                       bool
		// Steps also have fields that only concern the SDK.
		Steps json.RawMessage
	}
	req, err := plannedBuild(r)
	if err = cmp.Or(err, readExactBody(w, r, &in)); err != nil {
		return 0, nil, err
	}
	var steps []step
	if err := json.Unmarshal([]byte(cmp.Or(string(in.Steps), "[]")), &steps); err != nil {
		return 0, nil, apierr.Invalid.New("%v", jsonerr.Struct("steps", err))
	}
	parent, user := templateRef(in.FromTemplate), ""
	if parent != "" && parent != template.Base {
		t, err := e.api.GetTemplate(r.Context(), &airlockv1.GetTemplateRequest{Name: parent})
		if err != nil {
			return 0, nil, err
		}
		parent, user = t.Name+"@"+t.Digest, cmp.Or(t.Config.GetUser(), "root")
	}
	content, err := writeDockerfile(in.FromImage, parent, user, steps)
	if err != nil {
		return 0, nil, err
	}
	file := &airlockv1.CreateBuildRequest_Dockerfile{Content: []byte(content), Contexts: map[string]string{}}
	req.Source, req.NoCache = &airlockv1.CreateBuildRequest_Dockerfile_{Dockerfile: file}, in.Force
	for i, s := range steps {
		if req.NoCache = req.NoCache || s.Force; s.Type == "COPY" {
			upload, err := e.api.GetUpload(r.Context(), &airlockv1.GetUploadRequest{Sha256: aliasOf(s.FilesHash)})
			if file.Contexts[contextName(i)] = upload.GetSha256(); err != nil {
				return 0, nil, err
			}
		}
	}
	if login := in.FromImageRegistry; login != nil {
		image, err := name.ParseReference(in.FromImage)
		if err != nil || login["type"] != "registry" {
			return 0, nil, unsupported("that registry's own kind of credentials; give a username and a password")
		}
		req.Credentials = []*airlockv1.CreateBuildRequest_Credential{{Registry: image.Context().RegistryStr(), Username: login["username"], Password: login["password"]}}
	}
	if in.StartCmd != "" || in.ReadyCmd != "" {
		req.WarmStart = &airlockv1.WarmStart{Command: cmp.Or(in.StartCmd, "true"), ReadyCommand: cmp.Or(in.ReadyCmd, "sleep 20"), Timeout: &durationpb.Duration{Seconds: readySeconds}}
	}
	if isInspectsDocker(req.Name, steps) {
		if err := e.buildOnDocker(r.Context(), req); err != nil {
			return 0, nil, err
		}
	}
	req.Egress, _ = network{}.policy(nil) // That is all open.
	_, err = e.api.CreateBuild(client.WithIdempotencyKey(r.Context(), req.Id), req)
	return http.StatusAccepted, nil, err
}

var buildStates = map[airlockv1.Build_State]string{
	airlockv1.Build_QUEUED: "waiting", airlockv1.Build_RUNNING: "building", airlockv1.Build_SUCCEEDED: "ready", airlockv1.Build_FAILED: "error", airlockv1.Build_CANCELLED: "error",
}

func (e *Edge) buildStatus(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	req, err := plannedBuild(r)
	if err != nil {
		return 0, nil, err
	}
	offset, _ := strconv.Atoi(r.URL.Query().Get("logsOffset"))
	build, err1 := e.api.GetBuild(r.Context(), &airlockv1.GetBuildRequest{Id: req.Id})
	// A log's token is the number of entries before the page.
	page, err2 := e.api.ListBuildLog(r.Context(), &airlockv1.ListBuildLogRequest{Id: req.Id, PageToken: strconv.Itoa(offset)})
	if err := cmp.Or(err1, err2); err != nil {
		return 0, nil, err
	}
	entries := []object{}
	for _, entry := range page.Entries {
		entries = append(entries, object{"timestamp": entry.Time.AsTime(), "level": "info", "message": strings.TrimSuffix(entry.Text, "\n")})
	}
	answer := object{"templateID": build.Name, "buildID": r.PathValue("build"), "status": buildStates[build.State], "logs": []string{}, "logEntries": entries}
	if f := build.Failure; f != nil {
		answer["reason"] = object{"message": strings.TrimSpace(fmt.Sprintf("%s: %s\n%s", f.Step, f.Message, f.Output)), "step": stepAt(int(f.Line))}
	} else if build.State == airlockv1.Build_CANCELLED {
		answer["reason"] = object{"message": "the build was cancelled"}
	}
	return http.StatusOK, answer, nil
}
