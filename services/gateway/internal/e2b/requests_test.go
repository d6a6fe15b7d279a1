package e2b

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"
)

type someRequest struct {
	Timeout int
	Network network
}

func TestUnknownFields(t *testing.T) {
	var many strings.Builder
	for i := range maxIgnoredFields + 1 {
		fmt.Fprintf(&many, `"f%d": 1, `, i)
	}
	for text, want := range map[string]string{
		`{"colour": "red", "timeout": 5, "hints": {"a": 1}}`: "5 [colour hints] <nil>",
		`{"timeout": 5, "iam": null}`:                        "5 [iam] <nil>",
		`{"colour": "red", "iam": {}}`:                       `option "iam"`,
		`{"allowInternetAccess": false}`:                     `option "allowInternetAccess"`,
		`{"pausedRetentionSeconds": 5}`:                      `option "pausedRetentionSeconds"`,
		`{"lifecycle": {"onTimeout": "pause"}}`:              `option "lifecycle"`,
		`{"openPorts": [80]}`:                                `option "openPorts"`,
		`{"report": 1, "timeout": 5}`:                        "5 [report] <nil>",
		`{"network": {"colour": 1}}`:                         `option "colour"`,
		`{"network": {"colour": 1}, "colour": 1}`:            `option "colour"`,
		`{"network": {"timeout": 1}, "timeout": 1}`:          `option "timeout"`,
		`{"colour": "red", "timeout": "5"}`:                  "InvalidArgument",
		`{` + many.String() + `"timeout": 5}`:                "does not support the option",
	} {
		var in someRequest
		ignored, err := decodeKnown([]byte(text), &in)
		if got := fmt.Sprint(in.Timeout, ignored, err); !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

// Ignoring a field changes no other.
func FuzzDecodeKnown(f *testing.F) {
	f.Add(`{"colour": "red", "timeout": 5, "network": {"denyOut": ["0.0.0.0/0"]}}`)
	f.Add(`{"network": {"denyOut": ["0.0.0.0/0"]}, "x": null, "Network": {"allowOut": []}, "network": {}}`)
	f.Add(`{"x": 1, "timeout": 1, "Timeout": 2}`)
	f.Fuzz(func(t *testing.T, text string) {
		var got, want someRequest
		if _, err := decodeKnown([]byte(text), &got); err != nil {
			return
		}
		if err := json.NewDecoder(strings.NewReader(text)).Decode(&want); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %v, want %v (%v)", got, want, err)
		}
	})
}
