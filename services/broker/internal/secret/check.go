package secret

import (
	"cmp"
	"context"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/broker/internal/db"
)

const (
	// A shorter value would be found, and starred, all over honest answers.
	minValueBytes = 8
	maxValueBytes = 8192
)

var (
	parameterForm   = regexp.MustCompile(`^[A-Za-z0-9_.~$\[\]-]*$`)
	accessKeyIDForm = regexp.MustCompile(`^[^/, ]+$`)
)

func printable(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' })
}

// headerName refuses those that steer the request, or that HTTP itself owns.
func headerName(text string) (string, error) {
	name := http.CanonicalHeaderKey(strings.TrimSpace(text))
	owned := []string{"Host", "Connection", "Upgrade", "Te", "Trailer", "Transfer-Encoding", "Content-Length", "Accept-Encoding", "Range"}
	if !httpguts.ValidHeaderFieldName(name) || slices.Contains(owned, name) || strings.HasPrefix(name, "Airlock-") {
		return "", apierr.Invalid.New("%q is not a header that can carry a secret", text)
	}
	return name, nil
}

// Check returns a secret's row, and what is to be sealed for it. It never quotes the
// value, nor a header rule, into which one may have been pasted.
func Check(
	ctx context.Context, dialer *outbound.Dialer, req *airlockv1.SetSecretRequest,
) (row db.SecretSetParams, plain []byte, err error) {
	row = db.SecretSetParams{Name: req.Name, Transient: req.Transient, UncheckedRanges: req.UncheckedRanges}
	switch {
	case req.Oauth2 != nil && req.Aws != nil, req.Value != "" && (req.Oauth2 != nil || req.Aws != nil):
		err = apierr.Invalid.New("give one of value, oauth2 and aws")
	case req.ValueFrom != "" && (req.Value != "" || req.Oauth2 != nil || req.Aws != nil || req.ValueFrom == req.Name):
		err = apierr.Invalid.New("value_from: name another secret, and leave out value, oauth2 and aws")
	case req.ValueFrom != "":
		row.Kind = Reference
		row.ValueFrom = req.ValueFrom
	case req.Oauth2 != nil:
		row.Kind = OAuth2
		row.TokenUrl = req.Oauth2.TokenUrl
		plain, err = checkOAuth2(ctx, dialer, req.Oauth2)
	case req.Aws != nil:
		row.Kind = AWS
		plain, err = checkAWS(req)
	default:
		row.Kind = Value
		plain = []byte(req.Value)
		if !isOpenHeader(req) {
			err = checkValue("value", req.Value)
		}
	}
	if err != nil {
		return row, nil, err
	}
	scope, err := policy.ParseScope(req.Hosts)
	if err != nil {
		return row, nil, apierr.Invalid.New("hosts: %v", err)
	}
	row.Hosts = policy.Spell(scope)
	return row, plain, checkPlaces(req, &row)
}

// isOpenHeader holds for a request that only sets a header, which has nothing secret in it.
func isOpenHeader(req *airlockv1.SetSecretRequest) bool {
	hasValue := req.Value != "" || req.ValueFrom != "" || req.Oauth2 != nil
	usesValue := strings.Contains(req.Header, "{}") || len(req.ReplaceIn) > 0 || req.Query != ""
	return strings.Contains(req.Header, ":") && !hasValue && !usesValue
}

func checkValue(field, value string) error {
	if len(value) < minValueBytes || len(value) > maxValueBytes || !printable(value) || strings.TrimSpace(value) != value {
		return apierr.Invalid.New(
			"%s: want %d to %d characters of printable ASCII on one line, with no space at either end",
			field, minValueBytes, maxValueBytes)
	}
	return nil
}

func checkOptional(field, value string) error {
	if value == "" {
		return nil
	}
	return checkValue(field, value)
}

// checkPlaces fills in where the value goes.
func checkPlaces(req *airlockv1.SetSecretRequest, row *db.SecretSetParams) error {
	if !parameterForm.MatchString(req.Query) || req.Value != "" && strings.Contains(req.Query, req.Value) {
		return apierr.Invalid.New(`query: want only the parameter's name, such as "key"`)
	}
	row.Query = req.Query
	if req.Header != "" {
		name, text, _ := strings.Cut(req.Header, ":")
		pasted := req.Value != "" && strings.Contains(req.Header, req.Value)
		if !printable(text) || pasted || !strings.Contains(text, "{}") && !isOpenHeader(req) {
			return apierr.Invalid.New("header: write it as `Name: text {}`, with {} where the value goes")
		}
		name, err := headerName(name)
		if err != nil {
			return err
		}
		row.Header = name + ": " + strings.TrimSpace(text)
	}
	row.ReplaceIn = []string{}
	for _, text := range req.ReplaceIn {
		name, err := headerName(text)
		if err != nil {
			return err
		}
		row.ReplaceIn = append(row.ReplaceIn, name)
	}
	return nil
}

func checkOAuth2(ctx context.Context, dialer *outbound.Dialer, c *airlockv1.OAuth2Credentials) ([]byte, error) {
	tokenURL, err := dialer.CheckURL(ctx, c.TokenUrl)
	switch {
	case err != nil:
		return nil, apierr.Invalid.New("oauth2.token_url: %v", err)
	case tokenURL.Scheme != "https":
		return nil, apierr.Invalid.New("oauth2.token_url: a secret is only sent over TLS, so it must start with https://")
	case c.ClientId == "" || len(c.ClientId) > maxValueBytes || !printable(c.ClientId):
		return nil, apierr.Invalid.New("oauth2.client_id: want 1 to %d characters of printable ASCII", maxValueBytes)
	case len(c.Scope) > maxValueBytes || !printable(c.Scope):
		return nil, apierr.Invalid.New("oauth2.scope: want up to %d characters of printable ASCII", maxValueBytes)
	case c.ClientSecret == "" && c.RefreshToken == "":
		return nil, apierr.Invalid.New("oauth2: give a client_secret, a refresh_token, or both")
	}
	if err := checkOptional("oauth2.client_secret", c.ClientSecret); err != nil {
		return nil, err
	}
	if err := checkOptional("oauth2.refresh_token", c.RefreshToken); err != nil {
		return nil, err
	}
	return proto.Marshal(c)
}

func checkAWS(req *airlockv1.SetSecretRequest) ([]byte, error) {
	if cmp.Or(req.Header, req.Query) != "" || len(req.ReplaceIn) > 0 {
		return nil, apierr.Invalid.New("aws: its keys sign requests and are put into none, so leave out header, replace_in and query")
	}
	if err := checkValue("aws.access_key_id", req.Aws.AccessKeyId); err != nil {
		return nil, err
	}
	if !accessKeyIDForm.MatchString(req.Aws.AccessKeyId) {
		return nil, apierr.Invalid.New("aws.access_key_id: it can have no slash, comma or space; are the two keys swapped?")
	}
	if err := checkValue("aws.secret_access_key", req.Aws.SecretAccessKey); err != nil {
		return nil, err
	}
	if err := checkOptional("aws.session_token", req.Aws.SessionToken); err != nil {
		return nil, err
	}
	return proto.Marshal(req.Aws)
}
