// Package tokens gets and renews the access tokens of OAuth 2 secrets. However many requests
// and brokers want one, the provider is asked once: a lease in the record says by whom.
package tokens

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/singleflight"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/secret"
	"github.com/airlock/airlock/services/broker/internal/vault"
)

const (
	providerDeadline = 20 * time.Second
	// leaseTime leaves time to store the provider's answer.
	leaseTime    = providerDeadline + 10*time.Second
	pollInterval = 50 * time.Millisecond
	// maxRenewals is for a tenant, at a time. Each may hold a provider's answer of up to 1 MiB.
	maxRenewals = 64
	// storePatience is how long a new refresh token is kept for a database that is away.
	storePatience = 24 * time.Hour

	// A token is renewed when a fifth of its life is left, but at most maxEarly before its end.
	maxEarly = time.Minute
	// unknownLife is taken for a token whose provider names none.
	unknownLife = time.Hour
	// After a failure the provider is left alone for retryAfter, or for retryWhileValid if the old token still serves.
	retryAfter      = 5 * time.Second
	retryWhileValid = time.Minute
	// minLife keeps a guest that provokes 401s from having tokens renewed without end.
	minLife = 30 * time.Second
)

// Source gives out access tokens.
type Source struct {
	postgres *pgxpool.Pool
	db       *db.Queries
	vault    *vault.Vault
	dialer   *outbound.Dialer

	flights singleflight.Group
	// renewing is shared by the renewals under way, and taken by Close.
	renewing sync.RWMutex
	closed   bool

	mu     sync.Mutex
	flying map[string]int
}

// New makes a Source.
func New(postgres *pgxpool.Pool, v *vault.Vault, dialer *outbound.Dialer) *Source {
	return &Source{postgres: postgres, db: db.New(postgres), vault: v, dialer: dialer, flying: map[string]int{}}
}

// Close waits a while for the renewals under way, since each may hold the only valid refresh token.
func (s *Source) Close() {
	done := make(chan struct{})
	go func() {
		s.renewing.Lock()
		defer s.renewing.Unlock()
		s.closed = true
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(leaseTime):
	}
}

// Token is an access token.
type Token struct {
	Access string
	// Hidden are the secret's other values, which no answer may show either.
	Hidden []string
	// row is the secret as it was stored with this token.
	row db.Secret
}

// stored is what the column "token" holds, as JSON.
type stored struct {
	Access string `json:"access_token"`
	// Expiry is zero if the provider has named none.
	Expiry time.Time `json:"expiry,omitzero"`
	// Refresh takes the place of the secret's own refresh token.
	Refresh string `json:"refresh_token,omitempty"`
}

func (t stored) valid() bool {
	return t.Access != "" && (t.Expiry.IsZero() || time.Now().Before(t.Expiry))
}

// Get returns a secret's access token, and renews it first if that is due. The
// provider's address must pass the rules against addresses in tenantCap.
func (s *Source) Get(ctx context.Context, row db.Secret, tenantCap *policy.Policy) (Token, error) {
	if time.Now().Before(row.TokenDueTime) {
		return s.tokenOf(row)
	}
	key := fmt.Sprint(row.TenantID, "/", row.Name, "/", row.GrantTime.UnixMicro())
	flight := s.flights.DoChan(key, func() (_ any, err error) {
		// It outlasts the request, since a provider's answer must not be lost.
		ctx := context.WithoutCancel(ctx)
		defer daemon.Recover(ctx, "renew a token", &err)
		defer s.countFlight(row.TenantID, -1)
		if s.countFlight(row.TenantID, 1) > maxRenewals {
			return nil, fmt.Errorf("%d of the tenant's tokens are being renewed already; try again", maxRenewals)
		}
		return s.awaitRenewal(ctx, row, tenantCap)
	})
	select {
	case result := <-flight:
		if result.Err != nil {
			return Token{}, result.Err
		}
		return s.tokenOf(result.Val.(db.Secret))
	case <-time.After(2 * leaseTime):
		return Token{}, fmt.Errorf("the token of the secret %s is still being renewed; try again", row.Name)
	case <-ctx.Done():
		return Token{}, ctx.Err()
	}
}

// Doubt has a token renewed soon, since a host has refused it.
func (s *Source) Doubt(ctx context.Context, t Token) {
	due := t.row.TokenAskTime.Add(minLife)
	if !due.Before(t.row.TokenDueTime) {
		return
	}
	// If this fails, the next refusal does it.
	_ = s.db.TokenHasten(ctx, db.TokenHastenParams{
		TenantID: t.row.TenantID, Name: t.row.Name, TokenAskTime: t.row.TokenAskTime, DueTime: due,
	})
}

func (s *Source) open(row db.Secret) (c *airlockv1.OAuth2Credentials, t stored, err error) {
	c = new(airlockv1.OAuth2Credentials)
	if err := secret.OpenCredentials(s.vault, row, c); err != nil || row.Token == nil {
		return c, t, err
	}
	data, err := s.vault.Unseal(row.Token, secret.TokenLabel(row.TenantID, row.Name))
	if err != nil {
		return c, t, err
	}
	return c, t, json.Unmarshal(data, &t)
}

func (s *Source) tokenOf(row db.Secret) (Token, error) {
	c, t, err := s.open(row)
	if err != nil {
		return Token{}, err
	}
	if row.TokenProblem != "" && !t.valid() {
		return Token{}, fmt.Errorf("the secret %s has no access token: %s", row.Name, row.TokenProblem)
	}
	return Token{Access: t.Access, Hidden: []string{c.ClientSecret, c.RefreshToken, t.Refresh}, row: row}, nil
}

var errDatabase = errors.New("the request needs a new access token, and the broker cannot use its database")

// awaitRenewal returns the secret once this broker, or another, has asked the provider.
func (s *Source) awaitRenewal(ctx context.Context, seen db.Secret, tenantCap *policy.Policy) (db.Secret, error) {
	for ; ; time.Sleep(pollInterval) {
		row, leased, err := s.lease(ctx, seen)
		switch {
		case leased:
			return s.renew(ctx, seen, tenantCap)
		case errors.Is(err, pgx.ErrNoRows), err == nil && !row.GrantTime.Equal(seen.GrantTime):
			return row, fmt.Errorf("the secret %s was changed during the request; try again", seen.Name)
		case err != nil:
			slog.Warn("a token was not renewed", "error", err)
			return row, errDatabase
		case !row.TokenAskTime.Equal(seen.TokenAskTime):
			return row, nil
		}
	}
}

// lease gives the secret as it is now, if another has the lease or has used it.
func (s *Source) lease(ctx context.Context, seen db.Secret) (row db.Secret, leased bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, leaseTime-providerDeadline)
	defer cancel()
	n, err := s.db.TokenLease(ctx, db.TokenLeaseParams{
		TenantID:     seen.TenantID,
		Name:         seen.Name,
		GrantTime:    seen.GrantTime,
		TokenAskTime: seen.TokenAskTime,
		LeaseSeconds: leaseTime.Seconds(),
	})
	if err != nil || n > 0 {
		return row, n > 0, err
	}
	row, err = s.db.SecretGet(ctx, db.SecretGetParams{TenantID: seen.TenantID, Name: seen.Name})
	return row, false, err
}

// renew needs the lease. It returns the secret as it has been stored.
func (s *Source) renew(ctx context.Context, row db.Secret, tenantCap *policy.Policy) (db.Secret, error) {
	s.renewing.RLock()
	defer s.renewing.RUnlock()
	if s.closed {
		return row, errors.New("the secrets broker is stopping; try again")
	}
	credentials, before, err := s.open(row)
	if err != nil {
		return row, err
	}
	client := s.dialer.NewClient(tenantCap, providerDeadline)
	defer client.CloseIdleConnections()
	after, problem := askProvider(ctx, client, credentials, before)
	now := time.Now().Truncate(time.Microsecond)
	save := db.TokenSaveParams{
		TenantID:      row.TenantID,
		Name:          row.Name,
		GrantTime:     row.GrantTime,
		LeasedAskTime: row.TokenAskTime,
		IsNew:         after != before,
		TokenProblem:  problem,
		TokenAskTime:  now,
		TokenDueTime:  dueTime(now, after, problem != ""),
	}
	row.TokenProblem = save.TokenProblem
	row.TokenAskTime = save.TokenAskTime
	row.TokenDueTime = save.TokenDueTime
	row.Token, err = s.store(ctx, save, after)
	return row, err
}

func dueTime(now time.Time, t stored, failed bool) time.Time {
	switch {
	case failed && t.valid() && (t.Expiry.IsZero() || t.Expiry.Sub(now) > retryWhileValid):
		return now.Add(retryWhileValid)
	case failed:
		return now.Add(retryAfter)
	case t.Expiry.IsZero():
		return now.Add(unknownLife)
	}
	return t.Expiry.Add(-min(maxEarly, t.Expiry.Sub(now)/5))
}

// store tries until it succeeds, since the provider may have ended the refresh token that the record has.
func (s *Source) store(ctx context.Context, save db.TokenSaveParams, t stored) (sealed []byte, err error) {
	plain, err := json.Marshal(t)
	if err != nil {
		return nil, err
	}
	for start, tries := time.Now(), 0; time.Since(start) < storePatience; tries++ {
		if sealed, err = s.storeOnce(ctx, save, plain); err == nil {
			return sealed, nil
		}
		if tries == 0 {
			slog.Warn("a renewed token is not yet stored", "tenant", save.TenantID, "secret", save.Name, "error", err)
		}
		time.Sleep(pollInterval)
	}
	return nil, errDatabase
}

func (s *Source) storeOnce(ctx context.Context, save db.TokenSaveParams, plain []byte) (sealed []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, leaseTime)
	defer cancel()
	err = pgx.BeginFunc(ctx, s.postgres, func(tx pgx.Tx) error {
		q := s.db.WithTx(tx)
		// A rotation of the master key would otherwise write the token before this one back.
		if err := q.LockShared(ctx); err != nil {
			return err
		}
		save.Token = s.vault.Seal(plain, secret.TokenLabel(save.TenantID, save.Name))
		return q.TokenSave(ctx, save)
	})
	return save.Token, err
}

// countFlight adds to a tenant's number of renewals under way, and returns that.
func (s *Source) countFlight(tenant string, change int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := s.flying[tenant] + change
	s.flying[tenant] = n
	if n == 0 {
		delete(s.flying, tenant)
	}
	return n
}
