package e2b

import (
	"encoding/hex"
	"maps"
	"net/http"
	"regexp"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

const (
	// sourcePrefix starts the names of the source secrets that stand for those of E2B's Secret class.
	sourcePrefix = "e2b-secret."
	// A secret's id is secretIDPrefix and its name in hex, so it needs no lookup.
	secretIDPrefix = "sec_"
	// A placeholder in a header is secretPlaceholder, a name and "}".
	anyPlaceholder    = "${e2b."
	secretPlaceholder = anyPlaceholder + "secrets."
)

// secretNameForm leaves room for sourcePrefix.
var secretNameForm = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,117}$`)

// sourceOf gives our name for one of E2B's, which ignore case.
func sourceOf(name string) (source string, valid bool) {
	lower := strings.ToLower(name)
	return sourcePrefix + lower, secretNameForm.MatchString(name) && !strings.HasPrefix(lower, secretIDPrefix)
}

var errNoSecret = apierr.NoSecret.New("there is no such secret")

// sourceInPath takes an id or a name.
func sourceInPath(r *http.Request) (string, error) {
	name := r.PathValue("id")
	if encoded, isID := strings.CutPrefix(name, secretIDPrefix); isID {
		decoded, err := hex.DecodeString(encoded)
		if err != nil {
			return "", errNoSecret
		}
		name = string(decoded)
	}
	source, valid := sourceOf(name)
	if !valid {
		return "", errNoSecret
	}
	return source, nil
}

// parsePlaceholder turns a header's text into a rule with {}, and the source that fills it.
// The source is empty for a text with no placeholder. No error quotes the text, which may be secret.
func parsePlaceholder(text string) (rule, source string, err error) {
	if !strings.Contains(text, anyPlaceholder) {
		return "", "", nil
	}
	before, rest, isSecret := strings.Cut(text, secretPlaceholder)
	name, after, closed := strings.Cut(rest, "}")
	source, valid := sourceOf(name)
	switch {
	case !isSecret:
		return "", "", unsupported("placeholders other than those of Secret.fill, such as identity tokens")
	case strings.Count(text, anyPlaceholder) > 1:
		return "", "", unsupported("several placeholders in one header")
	case !closed || !valid:
		return "", "", apierr.Invalid.New("rules: a header's placeholder names no secret; make it with Secret.fill")
	case strings.Contains(before, "{}") || strings.Contains(after, "{}"):
		return "", "", unsupported("{} in a header that has a placeholder")
	}
	return before + "{}" + after, source, nil
}

func describeSecret(s *airlockv1.Secret, withPlaceholder bool) object {
	name, metadata := strings.TrimPrefix(s.Name, sourcePrefix), map[string]string{}
	maps.Copy(metadata, s.Labels)
	d := object{
		"secretID": secretIDPrefix + hex.EncodeToString([]byte(name)), "name": name, "metadata": metadata,
		"currentVersion": s.Version, "createdAt": s.CreateTime.AsTime(), "updatedAt": s.UpdateTime.AsTime(),
		"randomizedPlaceholder": false,
	}
	if withPlaceholder {
		d["placeholder"] = secretPlaceholder + name + "}"
	}
	return d
}

func (e *Edge) createSecret(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		Name, Value           string
		Metadata              map[string]string
		RandomizedPlaceholder bool
	}
	if err := readExactBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	if in.RandomizedPlaceholder {
		return 0, nil, unsupported("randomized placeholders")
	}
	source, valid := sourceOf(in.Name)
	if !valid {
		return 0, nil, apierr.Invalid.New(
			"name: want up to 117 letters, digits, '_', '.' and '-', not starting with %s", secretIDPrefix)
	}
	req := &airlockv1.SetSourceSecretRequest{Name: source, Value: in.Value, Labels: in.Metadata}
	made, err := e.api.SetSourceSecret(r.Context(), req)
	if err != nil {
		return 0, nil, err
	}
	return http.StatusCreated, describeSecret(made, true), nil
}

func (e *Edge) updateSecret(w http.ResponseWriter, r *http.Request) (int, any, error) {
	var in struct {
		Value    string
		Metadata map[string]string
	}
	if err := readExactBody(w, r, &in); err != nil {
		return 0, nil, err
	}
	source, err := sourceInPath(r)
	if err != nil {
		return 0, nil, err
	}
	updated, err := e.api.SetSourceSecret(r.Context(), &airlockv1.SetSourceSecretRequest{
		Name: source, Value: in.Value, Update: true, Labels: in.Metadata, ClearLabels: in.Metadata != nil,
	})
	if err != nil {
		return 0, nil, err
	}
	return http.StatusOK, describeSecret(updated, false), nil
}

func (e *Edge) findSecret(r *http.Request) (*airlockv1.Secret, error) {
	source, err := sourceInPath(r)
	if err != nil {
		return nil, err
	}
	found, err := e.api.GetSecret(r.Context(), &airlockv1.GetSecretRequest{Name: source})
	if err == nil && found.Kind != airlockv1.Secret_SOURCE {
		return nil, errNoSecret
	}
	return found, err
}

func (e *Edge) getSecret(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	found, err := e.findSecret(r)
	if err != nil {
		return 0, nil, err
	}
	return http.StatusOK, describeSecret(found, r.URL.Query().Get("includePlaceholder") != "false"), nil
}

func (e *Edge) deleteSecret(_ http.ResponseWriter, r *http.Request) (int, any, error) {
	found, err := e.findSecret(r)
	if err != nil {
		return 0, nil, err
	}
	_, err = e.api.DeleteSecret(r.Context(), &airlockv1.DeleteSecretRequest{Name: found.Name})
	return http.StatusNoContent, nil, err
}

func (e *Edge) listSecrets(w http.ResponseWriter, r *http.Request) (int, any, error) {
	page, err := e.api.ListSecrets(r.Context(), &airlockv1.ListSecretsRequest{
		NamePrefix: sourcePrefix,
		PageSize:   int32(limitOf(r.URL.Query())),
		PageToken:  strings.ToValidUTF8(r.URL.Query().Get("nextToken"), "?"),
	})
	if err != nil {
		return 0, nil, err
	}
	found := []object{}
	for _, s := range page.Secrets {
		if s.Kind == airlockv1.Secret_SOURCE {
			found = append(found, describeSecret(s, true))
		}
	}
	if page.NextPageToken != "" {
		w.Header().Set("X-Next-Token", page.NextPageToken)
	}
	return http.StatusOK, found, nil
}
