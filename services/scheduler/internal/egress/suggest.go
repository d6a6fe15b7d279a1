package egress

import (
	"context"
	"fmt"
	"net"
	"strconv"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/scheduler/internal/database"
	"github.com/airlock/airlock/services/scheduler/internal/db"
	"github.com/airlock/airlock/services/scheduler/internal/lifecycle"
	"github.com/airlock/airlock/services/scheduler/internal/paging"
	"github.com/airlock/airlock/services/scheduler/internal/sandboxes"
)

const (
	// maxAttempts is how many of the latest refusals are looked at, once repeats are left out.
	maxAttempts    = 2000
	maxSuggestions = 256
)

// Suggester turns the refusals in egress logs into rules.
type Suggester struct{ DB *database.DB }

// ListEgressSuggestions implements the API's call.
func (s *Suggester) ListEgressSuggestions(
	ctx context.Context, req *airlockv1.ListEgressSuggestionsRequest,
) (*airlockv1.ListEgressSuggestionsResponse, error) {
	row, err := sandboxes.Find(ctx, s.DB.Queries, req.SandboxId)
	if err != nil && row.State != lifecycle.Deleted {
		return nil, err
	}
	spec, err := sandboxes.PolicyOf(ctx, s.DB.Queries, row)
	// A deleted sandbox keeps no profile from being deleted.
	if apierr.NoProfile.Has(err) {
		row.AllowRules = policy.WithoutProfiles(row.AllowRules)
		row.DenyRules = policy.WithoutProfiles(row.DenyRules)
		spec, err = sandboxes.PolicyOf(ctx, s.DB.Queries, row)
	}
	if err != nil {
		return nil, err
	}
	rules, err := policy.Compile(spec)
	if err != nil {
		return nil, err
	}
	attempts, err := s.refusedAttempts(ctx, row.ID)
	if err != nil {
		return nil, err
	}
	allow := rules.Suggest(attempts[max(0, len(attempts)-maxAttempts):])
	return &airlockv1.ListEgressSuggestionsResponse{Allow: allow[:min(len(allow), maxSuggestions)]}, nil
}

func (s *Suggester) refusedAttempts(ctx context.Context, sandbox string) (attempts []policy.Attempt, _ error) {
	page := db.EgressLogListParams{SandboxID: sandbox, PageSize: paging.MaxSize}
	seen := map[string]bool{}
	for {
		rows, err := s.DB.EgressLogList(ctx, page)
		if err != nil {
			return nil, err
		}
		for _, row := range rows {
			entry := new(airlockv1.EgressLogEntry)
			if err := proto.Unmarshal(row.Entry, entry); err != nil {
				return nil, err
			}
			what := fmt.Sprintln(entry.Host, entry.Port, entry.Method, entry.Path)
			if attempt, ok := attemptOf(entry); ok && !seen[what] {
				seen[what] = true
				attempts = append(attempts, attempt)
			}
			page.After = row.Sequence
		}
		if len(rows) < paging.MaxSize {
			return attempts, nil
		}
	}
}

// attemptOf leaves out private and special addresses, which no rule can open.
func attemptOf(e *airlockv1.EgressLogEntry) (a policy.Attempt, ok bool) {
	if e.Verdict != airlockv1.EgressLogEntry_REFUSED {
		return a, false
	}
	a.Target, ok = targetOf(e.Host, e.Port)
	if !ok || a.Target.Name == "" && (outbound.Ranges{}).Objection(a.Target.Addr, nil) != "" {
		return a, false
	}
	if e.Method != "" {
		a.Request = &policy.Request{Method: e.Method, Path: e.Path}
	}
	// Only HTTP passes on a web port, so a refusal there that has no request was not for lack of a rule.
	return a, a.Request != nil || !a.Target.Web()
}

func targetOf(host string, port int32) (policy.Target, bool) {
	return outbound.ParseTarget(net.JoinHostPort(host, strconv.Itoa(int(port))))
}
