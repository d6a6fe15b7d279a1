package jsonerr

import (
	"encoding/json"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/api/airlockv1"
)

func explain(into proto.Message, text string) error {
	cause := protojson.Unmarshal([]byte(text), into)
	if cause == nil {
		return nil
	}
	return Proto(protojson.UnmarshalOptions{}, into.ProtoReflect().Descriptor(), []byte(text), cause)
}

func TestProtoNamesFieldAndCause(t *testing.T) {
	create, exec := new(airlockv1.CreateSandboxRequest), new(airlockv1.ExecRequest)
	for _, c := range []struct {
		into       proto.Message
		text, want string
	}{
		{create, `{"ttl": 90}`, `ttl: want a duration in seconds, as a string such as "90s" or "0.5s", got 90`},
		{create, `{"ttl": "5m"}`, `ttl: want a duration in seconds`},
		{create, `{"cpus": 1.5}`, `cpus: want a whole number that fits in int32, got 1.5`},
		{create, `{"memoryMib": "2G"}`, `memoryMib: want a whole number`},
		{create, `{"labels": {"a": "b", "c": 1}}`, `labels["c"]: want a string, got 1`},
		{create, `{"labels": ["a"]}`, `labels: want an object`},
		{create, `{"egress": {"allow": "example.com"}}`, `egress.allow: want an array, each item a string`},
		{create, `{"egress": {"allow": ["a", null]}}`, `egress.allow[1]: want a string, got null`},
		{create, `{"egress": {"alow": []}}`, `unknown field "egress.alow"`},
		{create, `{"egress": true}`, `egress: want an object, got true`},
		{create, `[]`, `the body: want an object, got []`},
		{exec, `{"binary_output": "yes"}`, `binary_output: want true or false`},
		{exec, `{"stdin_bytes": "!"}`, `stdin_bytes: want a string in base64`},
		{exec, `{"command": "\ud800"}`, `command: the string is not valid UTF-8`},
		{exec, `{"stdin": "a", "stdin_bytes": ""}`, `"stdin_bytes", oneof`},
		{new(airlockv1.Sandbox), `{"expire_time": 5}`, `expire_time: want a time in RFC 3339 form`},
		{new(airlockv1.Sandbox), `{"state": "up"}`, `state: want one of "STATE_UNSPECIFIED", `},
	} {
		if err := explain(c.into, c.text); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %s", c.text, err, c.want)
		}
	}
}

func TestStructNamesFieldAndCause(t *testing.T) {
	var into struct {
		Timeout *int32
		Network struct{ AllowOut []string }
	}
	for text, want := range map[string]string{
		`{"timeout": "90"}`:              "timeout: want a whole number that fits in int32, got string",
		`{"network": {"allowOut": "a"}}`: "network.allowOut: want an array, got string",
		`[]`:                             "the body: want an object, got array",
		`{`:                              "the body is not valid JSON",
	} {
		if err := Struct("", json.Unmarshal([]byte(text), &into)); !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", text, err, want)
		}
	}
}

// The search never blames a body that protojson takes.
func FuzzSearch(f *testing.F) {
	f.Add(`{"ttl": "1s", "labels": {"a": "b"}, "egress": {"allow": ["a"]}, "cpus": null}`)
	f.Add(`{"ttl": 90, "env": {"a": {}}}`)
	f.Fuzz(func(t *testing.T, text string) {
		req := new(airlockv1.CreateSandboxRequest)
		taken := protojson.Unmarshal([]byte(text), req) == nil
		err := Proto(protojson.UnmarshalOptions{}, req.ProtoReflect().Descriptor(), []byte(text), nil)
		if taken && err != nil {
			t.Fatalf("%s: %v", text, err)
		}
	})
}
