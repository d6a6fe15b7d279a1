package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/client"
	"github.com/airlock/airlock/pkg/ports"
	"github.com/airlock/airlock/pkg/rpcmeta"
	"github.com/airlock/airlock/pkg/template"
)

const (
	// envdVersion is the lowest at which the SDKs use all that we serve.
	envdVersion    = "0.6.4"
	defaultTimeout = 300
	pageSize       = 100

	// The labels under ownLabels hold what E2B knows of a sandbox and Airlock does not.
	ownLabels = "e2b/"
	// onTimeoutLabel marks those made here. It is "kill", "memory" or diskOnly.
	onTimeoutLabel = ownLabels + "on-timeout"
	diskOnly       = "disk-only"

	interpreterTemplate = "code-interpreter-v1"
	desktopTemplate     = "desktop"
	// envFile tells a server that was started warm of its sandbox's variables.
	envFile = "/run/airlock-env.json"
)

// publicPorts are all but that of the code interpreter and the desktop, which would run anyone's code.
var publicPorts = []string{"1-49998", "50000-65535"}

func seconds(given *int32, unset int32) *durationpb.Duration {
	if given != nil {
		unset = *given
	}
	return &durationpb.Duration{Seconds: int64(cmp.Or(unset, 1))}
}

func isFalse(b *bool) bool { return b != nil && !*b }

func (e *Edge) create(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		TemplateID                  string
		Timeout, CPUCount, MemoryMB *int32
		Metadata, EnvVars           map[string]string
		VolumeMounts                []volumeMount
		AutoPause                   bool
		AutoPauseMemory             *bool
		AutoResume                  struct{ Enabled bool }
		AllowInternetAccess         *bool `json:"allow_internet_access"`
		Network                     struct {
			network
			AllowPublicTraffic *bool
		}
		// Every sandbox is secure, and the SDK itself starts an MCP gateway.
		Secure, MCP json.RawMessage
	}
	if err := readBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	req := &airlockv1.CreateSandboxRequest{
		Cpus: in.CPUCount, MemoryMib: in.MemoryMB, Env: in.EnvVars, Labels: map[string]string{onTimeoutLabel: "kill"},
		Ttl: seconds(in.Timeout, defaultTimeout), WakeOnUse: &in.AutoResume.Enabled, IdlePause: &durationpb.Duration{}, IdleSuspend: &durationpb.Duration{},
		Volumes: mountsFor(in.VolumeMounts),
	}
	if err := addMetadata(req.Labels, in.Metadata); err != nil {
		return 0, nil, err
	}
	if in.AutoPause {
		req.ExpireAction = airlockv1.Sandbox_SUSPEND
		req.ExpireDiskOnly = isFalse(in.AutoPauseMemory)
		req.Labels[onTimeoutLabel] = "memory"
		if req.ExpireDiskOnly {
			req.Labels[onTimeoutLabel] = diskOnly
		}
	}
	if in.AutoResume.Enabled {
		// It wakes with no deadline.
		req.IdleSuspend = &durationpb.Duration{Seconds: max(req.Ttl.Seconds, defaultTimeout)}
	}
	if !isFalse(in.Network.AllowPublicTraffic) {
		req.PublicPorts = publicPorts
	}
	var err error
	if req.Egress, req.Secrets, err = e.applyNetwork(r, in.Network.network, in.AllowInternetAccess); err != nil {
		return 0, nil, err
	}
	sb, err := e.createFrom(client.WithIdempotencyKey(r.Context(), r.Header.Get(rpcmeta.IdempotencyKey)), in.TemplateID, req)
	if err != nil {
		return 0, nil, err
	}
	if len(in.EnvVars) > 0 && sb.Template != template.Base && !isPaused(sb) {
		env, _ := json.Marshal(in.EnvVars) // Strings always marshal.
		_, err = e.api.Upload(r.Context(), &airlockv1.WriteFileRequest{SandboxId: sb.Id, Path: envFile, Mode: "600"}, strings.NewReader(string(env)))
	}
	answer, failed := e.open(r, sb)
	if err = cmp.Or(err, failed); err != nil && r.Header.Get(rpcmeta.IdempotencyKey) == "" {
		// The caller will never learn of it. With a key it can, or may have already.
		_, _ = e.api.DeleteSandbox(context.WithoutCancel(r.Context()), &airlockv1.DeleteSandboxRequest{Id: sb.Id})
	}
	return http.StatusCreated, answer, err
}

// createFrom takes a template or a snapshot, which are one thing to E2B.
func (e *Edge) createFrom(ctx context.Context, id string, req *airlockv1.CreateSandboxRequest) (*airlockv1.Sandbox, error) {
	req.Template = templateRef(id)
	sb, err := e.api.CreateSandbox(ctx, req)
	if !apierr.NoTemplate.Has(err) {
		return sb, err
	}
	if snapshot, missing := e.findSnapshot(ctx, id); missing == nil {
		req.Template, req.FromSnapshot = "", snapshot.Id
		return e.api.CreateSandbox(ctx, req)
	}
	if id == interpreterTemplate || id == desktopTemplate {
		err = apierr.NoTemplate.New("the template %s has not been built yet; run `airlock template install %[1]s`", id)
	}
	return nil, err
}

func summary(sb *airlockv1.Sandbox) object {
	return object{"sandboxID": sb.Id, "templateID": sb.Template, "alias": sb.Template, "clientID": "airlock", "envdVersion": envdVersion, "cpuCount": sb.Cpus, "memoryMB": sb.MemoryMib}
}

// open gives what an SDK needs to use a sandbox.
func (e *Edge) open(r *http.Request, sb *airlockv1.Sandbox) (object, error) {
	var group errgroup.Group
	var tokens [2]*airlockv1.Key
	for i, port := range []*int32{nil, new(int32)} {
		group.Go(func() (err error) {
			req := &airlockv1.CreateTokenRequest{SandboxId: sb.Id, Lasting: true, Port: port, SignsUrls: port == nil}
			tokens[i], err = e.api.CreateToken(r.Context(), req)
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	// The default user goes along with the token, which spares each request a lookup.
	access := tokens[0].Secret
	if sb.Template == template.Base {
		access += asUser
	}
	e.signers.add(visitOf(r.Context()).tenant, sb.Id, access)
	answer := summary(sb)
	answer["envdAccessToken"], answer["trafficAccessToken"], answer["domain"] = access, tokens[1].Secret, ports.Authority(e.domain, r.Host)
	return answer, nil
}

var states = map[string][]airlockv1.Sandbox_State{
	"running": {airlockv1.Sandbox_RUNNING, airlockv1.Sandbox_RESUMING, airlockv1.Sandbox_ROLLING_BACK, airlockv1.Sandbox_LOST,
		airlockv1.Sandbox_RESTARTING},
	"paused": {airlockv1.Sandbox_PAUSING, airlockv1.Sandbox_PAUSED, airlockv1.Sandbox_SUSPENDING, airlockv1.Sandbox_SUSPENDED},
}

func isPaused(sb *airlockv1.Sandbox) bool { return slices.Contains(states["paused"], sb.State) }

// find counts a sandbox that has failed as gone.
func (e *Edge) find(r *http.Request) (*airlockv1.Sandbox, error) {
	sb, err := e.api.GetSandbox(r.Context(), &airlockv1.GetSandboxRequest{Id: strings.ToValidUTF8(r.PathValue("id"), "?")})
	if err == nil && !isPaused(sb) && !slices.Contains(states["running"], sb.State) {
		err = apierr.NoSandbox.New("sandbox %s is %s; `airlock get %[1]s` says more", sb.Id, strings.ToLower(sb.State.String()))
	}
	return sb, err
}

func detail(sb *airlockv1.Sandbox) object {
	state, onTimeout, end := "running", "kill", sb.CreateTime.AsTime().AddDate(100, 0, 0)
	if isPaused(sb) {
		state, end = "paused", time.Now().UTC()
	}
	if sb.ExpireTime != nil {
		end = sb.ExpireTime.AsTime()
	}
	if sb.ExpireAction == airlockv1.Sandbox_SUSPEND {
		onTimeout = "pause"
	}
	d := summary(sb)
	d["state"], d["startedAt"], d["endAt"], d["diskSizeMB"], d["metadata"] = state, sb.CreateTime.AsTime(), end, sb.DiskMib, metadataOf(sb.Labels)
	d["lifecycle"], d["volumeMounts"], d["pausedRetentionSeconds"], d["expiresAt"] = object{"onTimeout": onTimeout, "autoResume": sb.GetWakeOnUse()}, describeMounts(sb), nil, nil
	d["network"], d["allowInternetAccess"] = describeNetwork(sb)
	return d
}

func (e *Edge) get(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	sb, err := e.find(r)
	if err != nil {
		return 0, nil, err
	}
	return http.StatusOK, detail(sb), nil
}

func limitOf(query url.Values) int {
	limit, _ := strconv.Atoi(query.Get("limit"))
	return min(cmp.Or(max(0, limit), pageSize), pageSize)
}

// labelsOf reads a query within a query, whose keys and values are escaped once more.
func labelsOf(metadata string) (labels []string, err error) {
	pairs, err := url.ParseQuery(metadata)
	for key := range pairs {
		name, err1 := url.PathUnescape(key)
		value, err2 := url.PathUnescape(pairs.Get(key))
		err = cmp.Or(err, err1, err2)
		for label, part := range entryLabels(name, strings.ToValidUTF8(value, "?")) {
			labels = append(labels, label+"="+part)
		}
	}
	return labels, err
}

func (e *Edge) list(w http.ResponseWriter, r *http.Request) (int, any, error) {
	query := r.URL.Query()
	req := &airlockv1.ListSandboxesRequest{PageToken: strings.ToValidUTF8(query.Get("nextToken"), "?"), NewestFirst: query.Get("order") != "asc"}
	after, err := time.Parse(time.RFC3339, cmp.Or(query.Get("startedAfter"), "2000-01-01T00:00:00Z"))
	if err == nil {
		req.Label, err = labelsOf(query.Get("metadata"))
	}
	if err != nil {
		return 0, nil, apierr.Invalid.New("the query cannot be read: %v", err)
	}
	for state := range strings.SplitSeq(cmp.Or(strings.Join(query["state"], ","), "running,paused"), ",") {
		if req.State = append(req.State, states[state]...); states[state] == nil {
			return 0, nil, apierr.Invalid.New("state: %q is neither running nor paused", state)
		}
	}
	found, wanted := []object{}, templateRef(query.Get("template"))
	for more := true; more && len(found) < limitOf(query); more = req.PageToken != "" {
		req.PageSize = int32(limitOf(query) - len(found))
		page, err := e.api.ListSandboxes(r.Context(), req)
		if err != nil {
			return 0, nil, err
		}
		for _, sb := range page.Sandboxes {
			name, _, _ := strings.Cut(sb.Template, ":")
			if slices.Contains([]string{"", name, sb.Template, sb.FromSnapshot}, wanted) && !sb.CreateTime.AsTime().Before(after) && sb.Labels["airlock.build"] == "" {
				found = append(found, detail(sb))
			}
		}
		req.PageToken = page.NextPageToken
	}
	if req.PageToken != "" {
		w.Header().Set("X-Next-Token", req.PageToken)
	}
	return http.StatusOK, found, nil
}

func (e *Edge) kill(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	_, err := e.api.DeleteSandbox(r.Context(), &airlockv1.DeleteSandboxRequest{Id: strings.ToValidUTF8(r.PathValue("id"), "?")})
	return http.StatusNoContent, nil, err
}
