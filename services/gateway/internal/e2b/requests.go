package e2b

import (
	"bytes"
	"encoding/json"
	"log/slog"
	"maps"
	"net/http"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/services/gateway/internal/body"
	"github.com/airlock/airlock/services/gateway/internal/jsonerr"
)

const (
	maxIgnoredFields = 16
	maxIgnoredName   = 64
	// A larger request has no field ignored, since finding them takes memory that no budget counts.
	maxLenientBytes  = 1 << 20
	maxLenientFields = 64
)

// weighty matches the names of fields that may be about isolation, or about what is kept.
var weighty = regexp.MustCompile(`(?i)` +
	`network|internet|egress|ingress|proxy|dns|traffic|firewall|public|private|` +
	`allow|deny|block|disable|restrict|require|policy|isolat|secur|privileg|root|user|` +
	`iam|auth|access|token|secret|credential|encrypt|` +
	`lifecycle|timeout|ttl|expir|delet|kill|dry|^port|_port|(?-i:Port)|expos|visib|shar|passw|sudo|tls|` +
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
	unknown, refusal := decodeExact(data, into)
	var fields map[string]json.RawMessage
	if unknown == "" || len(data) > maxLenientBytes || json.Unmarshal(data, &fields) != nil {
		return nil, refusal
	}
	if len(fields) > maxLenientFields {
		return nil, refusal
	}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		if len(ignored) < maxIgnoredFields && canIgnore(name, fields[name]) && !hasField(into, name) {
			delete(fields, name)
			ignored = append(ignored, name)
		}
	}
	rest, _ := json.Marshal(fields) // They came from JSON.
	if _, err := decodeExact(rest, newLike(into)); err != nil {
		return nil, err
	}
	// The original, since the map has lost the order of fields, and those that were given twice.
	if err := json.Unmarshal(data, into); err != nil {
		return nil, apierr.Invalid.New("%v", jsonerr.Struct("", err))
	}
	return ignored, nil
}

func newLike(pointer any) any { return reflect.New(reflect.TypeOf(pointer).Elem()).Interface() }

// hasField asks package json, which has its own rules for matching names.
func hasField(request any, name string) bool {
	probe, _ := json.Marshal(map[string]any{name: nil}) // It cannot fail.
	unknown, _ := decodeExact(probe, newLike(request))
	return unknown == ""
}

func canIgnore(name string, value json.RawMessage) bool {
	return len(name) <= maxIgnoredName && (string(value) == "null" || !weighty.MatchString(name))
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
