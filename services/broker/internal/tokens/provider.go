package tokens

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/services/broker/internal/mask"
)

const (
	minTokenBytes   = 8
	maxTokenBytes   = 16 << 10
	maxProblemBytes = 400
)

// askProvider returns the tokens to keep, and if there is no new access token, the cause for the user.
func askProvider(
	ctx context.Context, client *http.Client, c *airlockv1.OAuth2Credentials, before stored,
) (after stored, problem string) {
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, oauth2.HTTPClient, client), providerDeadline)
	defer cancel()
	config := clientcredentials.Config{
		TokenURL:     c.TokenUrl,
		ClientID:     c.ClientId,
		ClientSecret: c.ClientSecret,
		Scopes:       strings.Fields(c.Scope),
	}
	refresh := cmp.Or(before.Refresh, c.RefreshToken)
	if refresh != "" {
		// The library's own refresher cannot send a scope, which Microsoft needs.
		config.EndpointParams = url.Values{"grant_type": {"refresh_token"}, "refresh_token": {refresh}}
	}
	token, err := authenticate(ctx, config)
	if err != nil {
		hidden := mask.Of(c.ClientSecret, url.QueryEscape(c.ClientSecret), refresh, c.RefreshToken, before.Access)
		text := outbound.Printable(hidden.Text(explain(err)))
		return before, text[:min(len(text), maxProblemBytes)]
	}
	after = stored{Access: token.AccessToken, Expiry: token.Expiry}
	if refresh != "" {
		after.Refresh = cmp.Or(token.RefreshToken, refresh)
	}
	if n := len(after.Access); n < minTokenBytes || n > maxTokenBytes || outbound.Printable(after.Access) != after.Access {
		before.Refresh = after.Refresh
		return before, fmt.Sprintf("the provider's token is not %d to %d characters of printable ASCII",
			minTokenBytes, maxTokenBytes)
	}
	return after, ""
}

// authenticate sends the client's secret in a header, and in the body only if that was refused.
// The library would try both after any failure, and report the second's cause for the first's.
func authenticate(ctx context.Context, config clientcredentials.Config) (*oauth2.Token, error) {
	if config.ClientSecret != "" {
		inHeader := config
		inHeader.AuthStyle = oauth2.AuthStyleInHeader
		if token, err := inHeader.Token(ctx); !refusesClient(err) {
			return token, err
		}
	}
	config.AuthStyle = oauth2.AuthStyleInParams
	return config.Token(ctx)
}

func refusesClient(err error) bool {
	refusal, ok := errors.AsType[*oauth2.RetrieveError](err)
	if !ok {
		return false
	}
	code := refusal.ErrorCode
	unauthorized := code == "" && refusal.Response.StatusCode == http.StatusUnauthorized
	return unauthorized || strings.HasPrefix(code, "invalid_client") || code == "invalid_request"
}

// explain quotes only the fields of an answer that are meant for people, since the rest may hold tokens.
func explain(err error) string {
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		text := fmt.Sprintf("the provider answered %d %s", refusal.Response.StatusCode, refusal.ErrorCode)
		if refusal.ErrorDescription != "" {
			text += ": " + refusal.ErrorDescription
		}
		return strings.TrimSpace(text)
	}
	if _, unsent := errors.AsType[*url.Error](err); unsent {
		return "the provider was not reached: " + outbound.WithoutURL(err).Error()
	}
	return "the provider's answer has no token in it"
}
