package broker

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/broker/internal/mask"
	"github.com/airlock/airlock/services/broker/internal/ranges"
	"github.com/airlock/airlock/services/broker/internal/secret"
	"github.com/airlock/airlock/services/broker/internal/sigv4"
	"github.com/airlock/airlock/services/broker/internal/tokens"
)

// use is one request's use of secrets.
type use struct {
	values []value
	tokens []tokens.Token
	// aws is nil unless the request is to be signed again.
	aws            *airlockv1.AwsCredentials
	guestSignature credential.Signature
	// uncheckedRanges is set if the owners of all its secrets have chosen so.
	uncheckedRanges bool

	// These are set as the request is sent. patterns has both sent and unsent, which are
	// the values that stay with the broker.
	patterns, sent, unsent mask.Patterns
	part                   *ranges.Part
}

// value is a fixed value or an access token, and where it goes.
type value struct {
	secret        policy.Secret
	text          string
	header, query string
}

// open gets what the secrets stand for, which may take a call to an OAuth 2 provider.
func (b *broker) open(g *grant, t policy.Target, r *http.Request, needed []policy.Secret) (u *use, err error) {
	u = &use{uncheckedRanges: true}
	for _, s := range needed {
		row := g.secrets[s.Name]
		u.uncheckedRanges = u.uncheckedRanges && row.UncheckedRanges
		v := value{secret: s, header: row.Header, query: row.Query}
		switch row.Kind {
		case secret.AWS:
			if u.guestSignature, err = signatureFor(s, t, r); err != nil {
				return nil, err
			}
			u.aws = new(airlockv1.AwsCredentials)
			if err := secret.OpenCredentials(b.vault, row, u.aws); err != nil {
				return nil, err
			}
			continue
		case secret.OAuth2:
			token, err := b.tokens.Get(r.Context(), row, g.tenantCap)
			if err != nil {
				return nil, err
			}
			u.tokens = append(u.tokens, token)
			v.text = token.Access
		case secret.Reference:
			if v.text, err = b.openReference(r.Context(), row); err != nil {
				return nil, err
			}
		default:
			if v.text, err = secret.OpenValue(b.vault, row, secret.Value); err != nil {
				return nil, err
			}
		}
		u.values = append(u.values, v)
	}
	return u, nil
}

func signatureFor(s policy.Secret, t policy.Target, r *http.Request) (credential.Signature, error) {
	sig, ok := credential.SignatureOf(r)
	if !ok || sig.AccessKeyID != credential.Placeholder(s.Name) {
		return sig, refused("the secret %s is only for requests that are signed by AWS4-HMAC-SHA256", s.Name)
	}
	chosenByOwner := s.NamesExactly(t) && sigv4.IsHostOf(sig.Service, t.Name)
	if sigv4.MintsCredentials(sig.Service) && !chosenByOwner {
		return sig, refused("%s can hand out new keys, so the secret %s must name that service's own host, without a star",
			sig.Service, s.Name)
	}
	return sig, nil
}

// send asks for the whole after all, if the part that the host gives cannot be masked.
func (u *use) send(out *http.Request, next http.RoundTripper, account budget.Account) (*http.Response, error) {
	u.insert(out)
	askForPlainAnswer(out.Header)
	if !u.uncheckedRanges {
		// Twice a signature's length covers its encodings.
		u.part = ranges.Widen(out, max(u.patterns.Longest(), 2*sigv4.SignatureBytes))
	}
	resp, err := u.signAndSend(out, next, account)
	if err != nil || u.part == nil || resp.StatusCode != http.StatusPartialContent {
		return resp, err
	}
	if encodingOf(resp) == "" && u.part.CanNarrow(resp) {
		return resp, nil
	}
	resp.Body.Close()
	u.part = nil
	whole := out.Clone(out.Context())
	ranges.AskForWhole(whole)
	return u.signAndSend(whole, next, account)
}

// insert puts the values into a request, and notes what must be hidden in its answer.
func (u *use) insert(out *http.Request) {
	var sent, unsent []string
	for _, v := range u.values {
		sent = append(sent, credential.Insert(out, v.secret, v.text, v.header)...)
		if v.query != "" {
			out.URL.RawQuery = credential.SetParameter(out.URL.RawQuery, v.query, v.text)
			// A redirect may have this URL inside another, and so encoded twice.
			sent = append(sent, url.QueryEscape(v.text))
		}
	}
	for _, token := range u.tokens {
		unsent = append(unsent, token.Hidden...)
	}
	if u.aws != nil {
		sent = append(sent, sigv4.Forms(u.aws)...)
		unsent = append(unsent, u.aws.SecretAccessKey)
	}
	u.sent = mask.Of(sent...)
	u.unsent = mask.Of(unsent...)
	u.patterns = slices.Concat(u.sent, u.unsent)
}

func (u *use) signAndSend(out *http.Request, next http.RoundTripper, account budget.Account) (*http.Response, error) {
	if u.aws != nil {
		signature, err := sigv4.Sign(out, u.guestSignature, u.aws, account)
		if err != nil {
			return nil, err
		}
		u.sent = append(u.sent, mask.Of(signature)...)
		u.patterns = slices.Concat(u.sent, u.unsent)
	}
	return next.RoundTrip(out)
}

// noteStatus has the access tokens that a host has refused renewed.
func (u *use) noteStatus(resp *http.Response, source *tokens.Source) {
	if resp.StatusCode != http.StatusUnauthorized {
		return
	}
	ctx, cancel := context.WithTimeout(resp.Request.Context(), lookupDeadline)
	defer cancel()
	for _, token := range u.tokens {
		source.Doubt(ctx, token)
	}
}

// hideIn masks an error, which may quote what the host sent.
func (u *use) hideIn(err error) error {
	if outbound.IsRefusal(err) {
		return err
	}
	return errors.New(u.patterns.Text(err.Error()))
}
