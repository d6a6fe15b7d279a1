package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

// fields are a JSON object's, by their names in lower case and without underscores.
// So the files that providers hand out, with AccessKeyId or clientId, are read as they are.
type fields map[string]any

func fieldName(name string) string {
	return strings.ToLower(strings.NewReplacer("_", "", "-", "").Replace(name))
}

// parseFields quotes nothing of the text, which is secret.
func parseFields(text string) (fields, error) {
	var object map[string]any
	err := json.Unmarshal([]byte(text), &object)
	if bad, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + strings.Count(text[:min(int(bad.Offset), len(text))], "\n")
		return nil, fmt.Errorf("standard input is not JSON in UTF-8 (line %d); --help shows what it should be", line)
	}
	if err != nil {
		return nil, errors.New("standard input is not a JSON object; --help shows what it should be")
	}
	parsed := fields{}
	for name, value := range object {
		if _, twice := parsed[fieldName(name)]; twice {
			return nil, fmt.Errorf("standard input has %.40q in two spellings", fieldName(name))
		}
		parsed[fieldName(name)] = value
	}
	return parsed, nil
}

// field is a text to read, and whether it must be there.
type field struct {
	name     string
	into     *string
	required bool
}

func (f fields) read(wanted ...field) error {
	for _, w := range wanted {
		switch value := f[fieldName(w.name)].(type) {
		case string:
			*w.into = strings.TrimSpace(value)
		case nil:
		default:
			return fmt.Errorf("standard input: %q must be text, in quotes", w.name)
		}
		if w.required && *w.into == "" {
			return fmt.Errorf("standard input lacks %q, at the top of its JSON", w.name)
		}
	}
	return nil
}

func parseOAuth2(text, tokenURL string) (*airlockv1.OAuth2Credentials, error) {
	f, err := parseFields(text)
	if err != nil {
		return nil, err
	}
	c := &airlockv1.OAuth2Credentials{TokenUrl: tokenURL}
	return c, f.read(
		field{"client_id", &c.ClientId, true},
		field{"client_secret", &c.ClientSecret, false},
		field{"refresh_token", &c.RefreshToken, false},
		field{"scope", &c.Scope, false},
	)
}

func parseAWS(text string) (*airlockv1.AwsCredentials, error) {
	f, err := parseFields(text)
	if err != nil {
		return nil, err
	}
	c := new(airlockv1.AwsCredentials)
	return c, f.read(
		field{"access_key_id", &c.AccessKeyId, true},
		field{"secret_access_key", &c.SecretAccessKey, true},
		field{"session_token", &c.SessionToken, false},
	)
}
