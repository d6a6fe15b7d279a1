package e2b

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"net/http"
	"reflect"
	"regexp"
	"strconv"
	"strings"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/gateway/internal/body"
	"github.com/airlock/airlock/services/gateway/internal/jsonerr"
)

const (
	maxIgnoredFields = 16
	maxIgnoredName   = 64
)

// weighty matches the names of fields that may be about isolation, or about what is kept.
var weighty = regexp.MustCompile(`(?i)` +
	`network|internet|egress|ingress|proxy|dns|traffic|firewall|public|private|` +
	`allow|deny|block|disable|restrict|require|policy|isolat|secur|privileg|root|user|` +
	`iam|auth|access|token|secret|credential|encrypt|` +
	`volume|mount|read_?only|disk|memory|cpu|persist|retention|retain|keep|pause|snapshot|backup`)

// readBody ignores the fields that a newer SDK may add, unless that could loosen isolation or lose data.
func readBody(w http.ResponseWriter, r *http.Request, into any) error {
	data, err := body.ReadJSON(w, r)
	if err != nil || data == nil {
		return err
	}
	ignored, err := decodeKnown(data, into)
	if err == nil && len(ignored) > 0 {
		slog.Warn("a request of E2B's has fields that Airlock does not know, and ignores", "fields", ignored)
	}
	return err
}

// readExactBody is for requests in which every field is weighty.
func readExactBody(w http.ResponseWriter, r *http.Request, into any) error {
	data, err := body.ReadJSON(w, r)
	if err != nil || data == nil {
		return err
	}
	_, err = decodeExact(data, into)
	return err
}

// decodeKnown ignores fields only at the top. One inside a known field would change what that means.
func decodeKnown(data []byte, into any) (ignored []string, err error) {
	if err := json.NewDecoder(bytes.NewReader(data)).Decode(into); err != nil {
		return nil, apierr.Invalid.New("%v", jsonerr.Struct("", err))
	}
	// Package json names one unknown field at a time.
	for {
		unknown, err := decodeExact(data, reflect.New(reflect.TypeOf(into).Elem()).Interface())
		if unknown == "" || len(unknown) > maxIgnoredName || len(ignored) == maxIgnoredFields {
			return ignored, err
		}
		var fields map[string]json.RawMessage
		if json.Unmarshal(data, &fields) != nil || !canIgnore(unknown, fields[unknown]) {
			return ignored, err
		}
		delete(fields, unknown)
		ignored = append(ignored, unknown)
		data, _ = json.Marshal(fields) // They came from JSON.
	}
}

// canIgnore takes nil for the value of a field that is not at the top.
func canIgnore(name string, value json.RawMessage) bool {
	return string(value) == "null" || value != nil && !weighty.MatchString(name)
}

// decodeExact refuses the first field that into lacks, and names it.
func decodeExact(data []byte, into any) (unknown string, err error) {
	in := json.NewDecoder(bytes.NewReader(data))
	in.DisallowUnknownFields()
	if err = in.Decode(into); err == nil {
		return "", nil
	}
	quoted, ok := strings.CutPrefix(err.Error(), "json: unknown field ")
	if !ok {
		return "", apierr.Invalid.New("%v", jsonerr.Struct("", err))
	}
	unknown, _ = strconv.Unquote(quoted) // Package json has quoted it.
	return unknown, unsupported("the option " + quoted)
}
