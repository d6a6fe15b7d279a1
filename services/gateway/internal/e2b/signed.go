package e2b

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/rawtext"
	"github.com/airlock/airlock/pkg/signedurl"
)

const (
	maxExpiryDigits = 20
	// maxSearchesWaiting is for each client address.
	maxSearchesWaiting = 256
	maxSandboxIDBytes  = 128
	questionDeadline   = 15 * time.Second
	// asUser ends an access token whose default account is "user".
	asUser = ".user"
)

// signature is what a signed URL claims: that sum is the hash of head, a token and tail.
type signature struct {
	head, tail string
	sum        []byte
	expired    bool
}

func parseSignature(r *http.Request) (signature, error) {
	query, operation := r.URL.Query(), "read"
	if r.Method == http.MethodPost {
		operation = "write"
	}
	// Some SDKs leave a plus sign unescaped.
	encoded := strings.ReplaceAll(strings.TrimPrefix(query.Get("signature"), "v1_"), " ", "+")
	sum, _ := base64.RawStdEncoding.DecodeString(encoded)
	s := signature{head: query.Get("path") + ":" + operation + ":" + query.Get("username") + ":", sum: sum}
	expiry := query.Get("signature_expiration")
	end, err := strconv.ParseInt(cmp.Or(expiry, "0"), 10, 64)
	tooLong := len(s.head) > limits.PathBytes+100 || len(expiry) > maxExpiryDigits
	if err != nil || tooLong || strings.Contains(query.Get("username"), ":") {
		return s, apierr.Invalid.New("the signed URL is malformed")
	}
	if expiry != "" {
		s.tail, s.expired = ":"+expiry, end < time.Now().Unix()
	}
	return s, nil
}

var errNoSigner = apierr.Unauthenticated.New("the signature is not valid, or its sandbox is gone")

func (s signature) match(candidates []signer) (sandbox, token string, err error) {
	matcher := signedurl.NewMatcher([]byte(s.head), s.sum)
	for _, candidate := range candidates {
		for _, token := range candidate.tokens {
			if !matcher.Matches(token, s.tail) {
				continue
			}
			if s.expired {
				return "", "", apierr.Unauthenticated.New("signature is already expired")
			}
			return candidate.sandbox, token, nil
		}
	}
	return "", "", errNoSigner
}

// findSigner gives the token that signed a request. only may name its sandbox.
func (e *Edge) findSigner(r *http.Request, only string) (sandbox, token string, err error) {
	s, err := parseSignature(r)
	if err != nil {
		return "", "", err
	}
	sandbox, token, err = e.findKnownSigner(r, s, only)
	if errors.Is(err, errNoSigner) && len(s.sum) == sha256.Size {
		return e.askForSigner(r, s, only)
	}
	return sandbox, token, err
}

func (e *Edge) findKnownSigner(r *http.Request, s signature, only string) (sandbox, token string, err error) {
	if only != "" {
		return s.match(e.signers.of(only))
	}
	end, err := e.searches.await(r.Context(), clientOf(r))
	if err != nil {
		return "", "", err
	}
	defer end()
	return s.match(e.signers.all())
}

// askForSigner waits in a line of its own, so that a slow scheduler delays no URL whose token is known here.
func (e *Edge) askForSigner(r *http.Request, s signature, only string) (sandbox, token string, err error) {
	ctx, cancel := context.WithTimeout(r.Context(), questionDeadline)
	defer cancel()
	line := &e.questions
	if only != "" {
		line = &e.lookups // One sandbox's tokens are quick to try, so these wait for no search.
	}
	end, err := line.await(ctx, clientOf(r))
	if err != nil {
		return "", "", err
	}
	defer end()
	found, err := e.directory.FindSigner(ctx, &fleetv1.FindSignerRequest{
		Head:      []byte(s.head),
		Tails:     []string{s.tail, asUser + s.tail},
		Sha256:    s.sum,
		SandboxId: rawtext.Encode(only[:min(len(only), maxSandboxIDBytes)]),
	})
	if err != nil && status.Code(err) != codes.Unimplemented {
		return "", "", apierr.Unavailable.New(
			"this signature cannot be checked while the scheduler or its database is down; try again")
	}
	if found.GetToken() == "" {
		return "", "", errNoSigner
	}
	return s.match([]signer{{sandbox: found.SandboxId, tokens: []string{found.Token, found.Token + asUser}}})
}

// clientOf is a request's address, or for IPv6 its network.
func clientOf(r *http.Request) netip.Prefix {
	from, _ := netip.ParseAddrPort(r.RemoteAddr)
	addr := from.Addr().Unmap()
	network, _ := addr.Prefix(min(addr.BitLen(), 64))
	return network
}

// searches runs one search at a time, so that strangers take one core at most. A bad URL has
// no tenant, so it is clients that take turns: a flood delays another client by one search.
type searches struct {
	mu      sync.Mutex
	running chan struct{}
	clients map[netip.Prefix]*clientQueue
}

type clientQueue struct {
	// first is held by the client's search that is next to run.
	first   chan struct{}
	waiting int
}

var errNotChecked = apierr.Unavailable.New("the signature was not checked in time")

func (s *searches) await(ctx context.Context, client netip.Prefix) (end func(), err error) {
	own, err := s.join(client)
	if err != nil {
		return nil, err
	}
	select {
	case own.first <- struct{}{}:
	case <-ctx.Done():
		s.leave(client)
		return nil, errNotChecked
	}
	select {
	case s.running <- struct{}{}:
	case <-ctx.Done():
		<-own.first
		s.leave(client)
		return nil, errNotChecked
	}
	return func() {
		<-s.running
		<-own.first
		s.leave(client)
	}, nil
}

func (s *searches) join(client netip.Prefix) (*clientQueue, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clients == nil {
		s.running, s.clients = make(chan struct{}, 1), map[netip.Prefix]*clientQueue{}
	}
	if s.clients[client] == nil {
		s.clients[client] = &clientQueue{first: make(chan struct{}, 1)}
	}
	own := s.clients[client]
	if own.waiting == maxSearchesWaiting {
		return nil, apierr.LimitReached.New(
			"too many signed URLs from this address are being checked; try again shortly")
	}
	own.waiting++
	return own, nil
}

func (s *searches) leave(client netip.Prefix) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.clients[client].waiting--
	if s.clients[client].waiting == 0 {
		delete(s.clients, client)
	}
}
