// Package credential says which secrets a request asks for, and puts their values
// in. The egress gateway uses the first half to route, and the broker both.
package credential

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/airlock/airlock/pkg/policy"
)

// The headers by which an egress gateway and the broker speak of a request.
// Neither guests nor hosts can set or see them.
const (
	SandboxHeader    = "Airlock-Sandbox"
	GenerationHeader = "Airlock-Generation"
	TargetHeader     = "Airlock-Target"
	// ApprovalHeader names the approval of a request that no rule covers.
	ApprovalHeader = "Airlock-Approval"
	// RefusedHeader and FailedHeader carry the reason of an answer that is Airlock's own.
	RefusedHeader = "Airlock-Refused"
	FailedHeader  = "Airlock-Failed"
)

// StripOwnHeaders removes those headers.
func StripOwnHeaders(h http.Header) {
	for _, name := range []string{SandboxHeader, GenerationHeader, TargetHeader, ApprovalHeader, RefusedHeader, FailedHeader} {
		h.Del(name)
	}
}

// UsualHeaders are where a placeholder is replaced unless its secret says otherwise.
var UsualHeaders = []string{
	"Authorization", "X-Api-Key", "Api-Key", "Apikey", "X-Api-Token", "X-Auth-Token", "X-Access-Token",
	"X-Goog-Api-Key", "Private-Token", "Ocp-Apim-Subscription-Key",
}

// Placeholder is what guests see of a secret. It follows from the name alone, so
// it survives rotation, and it is worth nothing outside a sandbox that has the secret.
func Placeholder(name string) string {
	return fmt.Sprintf("airlock_secret_%.12x", sha256.Sum256([]byte(name)))
}

var gitPath = regexp.MustCompile(`/(info/refs|git-upload-pack|git-receive-pack)$|/info/lfs/`)

// anonymousGit reports whether git is asking with no credentials. It would get a
// 401 and prompt for them.
func anonymousGit(r *http.Request) bool {
	return r.Header.Get("Authorization") == "" && gitPath.MatchString(r.URL.Path) && strings.Contains(strings.ToLower(r.UserAgent()), "git")
}

func headersOf(s policy.Secret) []string {
	if s.Aws {
		return nil // Its value is put into no header.
	}
	if len(s.ReplaceIn) > 0 || s.SetsHeader {
		return s.ReplaceIn
	}
	return UsualHeaders
}

func basic(header string) (credentials string, ok bool) {
	scheme, encoded, _ := strings.Cut(header, " ")
	decoded, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded))
	return string(decoded), err == nil && strings.EqualFold(scheme, "Basic")
}

func mentions(h http.Header, s policy.Secret) bool {
	placeholder := Placeholder(s.Name)
	return slices.ContainsFunc(headersOf(s), func(name string) bool {
		return slices.ContainsFunc(h.Values(name), func(text string) bool {
			if credentials, ok := basic(text); ok {
				text = credentials
			}
			return strings.Contains(text, placeholder)
		})
	})
}

// Needed lists the secrets that a request over TLS is to get. All its meanings
// must be within a secret's scope.
func Needed(p *policy.Policy, t policy.Target, meanings []policy.Request, r *http.Request) (needed []policy.Secret) {
	git := anonymousGit(r)
	for _, s := range p.Secrets {
		if slices.ContainsFunc(meanings, func(req policy.Request) bool { return !s.Covers(t, req) }) {
			continue
		}
		forGit := git && slices.Contains(headersOf(s), "Authorization")
		if s.SetsHeader || forGit || mentions(r.Header, s) || signedFor(r, s) {
			needed, git = append(needed, s), git && !forGit
		}
	}
	return needed
}

// Insert puts a secret's value into a request. headerRule is "Name: text {}", or
// empty. It returns each form in which the value now travels.
func Insert(r *http.Request, s policy.Secret, value, headerRule string) (forms []string) {
	if value != "" {
		forms = []string{value}
	}
	asBasic := func(credentials string) string {
		forms = append(forms, base64.StdEncoding.EncodeToString([]byte(credentials)))
		return "Basic " + forms[len(forms)-1]
	}
	placeholder := Placeholder(s.Name)
	for _, name := range headersOf(s) {
		texts := r.Header.Values(name)
		for i, text := range texts {
			if credentials, ok := basic(text); ok && strings.Contains(credentials, placeholder) {
				texts[i] = asBasic(strings.ReplaceAll(credentials, placeholder, value))
			} else {
				texts[i] = strings.ReplaceAll(text, placeholder, value)
			}
		}
	}
	if name, text, ok := strings.Cut(headerRule, ": "); ok {
		r.Header.Set(name, strings.ReplaceAll(text, "{}", value))
	}
	if anonymousGit(r) && slices.Contains(headersOf(s), "Authorization") {
		// Forges take a token under any user's name.
		if !strings.Contains(value, ":") {
			value = "x-access-token:" + value
		}
		r.Header.Set("Authorization", asBasic(value))
	}
	return forms
}
