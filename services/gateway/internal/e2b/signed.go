package e2b

import (
	"cmp"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/limits"
)

const (
	// maxSigners is how many sandboxes are in each of the two generations.
	maxSigners = 5000
	// Each API key that connects to a sandbox has a token of its own.
	tokensEach = 4
)

// signers are the tokens that this gateway has seen lately. A signed URL names no
// sandbox and the record has only hashes, so each of these is tried.
type signers struct {
	// searching lets strangers take one core at most.
	searching sync.Mutex

	mu           sync.Mutex
	newer, older map[string][]string
}

func (s *signers) add(sandbox, token string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.newer == nil || len(s.newer) == maxSigners && s.newer[sandbox] == nil {
		s.newer, s.older = map[string][]string{}, s.newer
	}
	if tokens := s.newer[sandbox]; !slices.Contains(tokens, token) {
		s.newer[sandbox] = append([]string{strings.Clone(token)}, tokens[:min(len(tokens), tokensEach-1)]...)
	}
}

func (s *signers) all() (pairs [][2]string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, generation := range []map[string][]string{s.newer, s.older} {
		for sandbox, tokens := range generation {
			for _, token := range tokens {
				pairs = append(pairs, [2]string{sandbox, token})
			}
		}
	}
	return pairs
}

// find gives the token that signed a request. only may name its sandbox.
func (s *signers) find(r *http.Request, only string) (sandbox, token string, err error) {
	query, operation := r.URL.Query(), "read"
	if r.Method == http.MethodPost {
		operation = "write"
	}
	// Some SDKs leave a plus sign unescaped.
	want, _ := base64.RawStdEncoding.DecodeString(strings.ReplaceAll(strings.TrimPrefix(query.Get("signature"), "v1_"), " ", "+"))
	head, expiry := query.Get("path")+":"+operation+":"+query.Get("username")+":", query.Get("signature_expiration")
	end, unread := strconv.ParseInt(cmp.Or(expiry, "0"), 10, 64)
	if len(head) > limits.PathBytes+100 || unread != nil || strings.Contains(query.Get("username"), ":") {
		return "", "", apierr.Invalid.New("the signed URL is malformed")
	}
	s.searching.Lock()
	defer s.searching.Unlock()
	for _, pair := range s.all() {
		if cmp.Or(only, pair[0]) != pair[0] || r.Context().Err() != nil {
			continue
		}
		if sum := sha256.Sum256([]byte(strings.TrimSuffix(head+pair[1]+":"+expiry, ":"))); subtle.ConstantTimeCompare(sum[:], want) == 0 {
			continue
		}
		if expiry != "" && end < time.Now().Unix() {
			return "", "", apierr.Unauthenticated.New("signature is already expired")
		}
		return pair[0], pair[1], nil
	}
	return "", "", apierr.Unauthenticated.New("the signature is not valid, or this gateway has not seen its sandbox since it started")
}
