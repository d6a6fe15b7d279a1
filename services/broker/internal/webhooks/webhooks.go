// Package webhooks sends events to tenants' URLs, as the Standard Webhooks specification says.
// The record's own triggers queue the events; see the migration that makes the table "deliveries".
package webhooks

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/apierr"
)

// Types are those of all events.
var Types = []string{
	"sandbox.created", "sandbox.paused", "sandbox.suspended", "sandbox.resumed", "sandbox.rolled_back",
	"sandbox.restarted", "sandbox.change_failed", "sandbox.failed", "sandbox.lost", "sandbox.found",
	"sandbox.recovered", "sandbox.deleted",
	"build.started", "build.succeeded", "build.failed", "build.cancelled",
	"approval.requested", "approval.approved", "approval.rejected", "approval.withdrawn",
}

// NormalizeTypes checks types and families of events, and returns each once.
func NormalizeTypes(texts []string) ([]string, error) {
	types := []string{}
	for _, text := range texts {
		text = strings.ToLower(strings.TrimSpace(text))
		matches := func(known string) bool {
			family, _, _ := strings.Cut(known, ".")
			return text == known || text == family+".*"
		}
		if !slices.ContainsFunc(Types, matches) {
			return nil, apierr.Invalid.New(`events: %.100q is not a family such as "sandbox.*", nor one of %s`,
				text, strings.Join(Types, ", "))
		}
		types = append(types, text)
	}
	slices.Sort(types)
	return slices.Compact(types), nil
}

// NewSecret makes a signing secret.
func NewSecret() string {
	key := make([]byte, 32)
	rand.Read(key)
	return "whsec_" + base64.StdEncoding.EncodeToString(key)
}

// Label is what a webhook's secret is sealed under.
func Label(id string) string { return fmt.Sprintf("the secret of the webhook %q", id) }
