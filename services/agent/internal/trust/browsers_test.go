package trust

import (
	"bytes"
	"strings"
	"testing"
)

func TestFirefoxKeepsTheUsersPolicies(t *testing.T) {
	const ours = `"/usr/local/share/ca-certificates/airlock-0.crt"`
	for policy, want := range map[string]string{
		`{}`:   `{"policies":{"Certificates":{"Install":[` + ours + `]}}}`,
		`null`: `{"policies":{"Certificates":{"Install":[` + ours + `]}}}`,
		"\uFEFF{\r\n\"policies\": {\"DisablePocket\": true}}\r\n": `{"policies":{"Certificates":{"Install":[` + ours +
			`]},"DisablePocket":true}}`,
		`{"policies": {"Certificates": {"Install": ["/usr/local/share/ca-certificates/airlock-1.crt", "own.pem"]}}}`: `` +
			`{"policies":{"Certificates":{"Install":["own.pem",` + ours + `]}}}`,
	} {
		changed, err := withFirefoxRoots([]byte(policy), 1)
		if got := strings.Join(strings.Fields(string(changed)), ""); err != nil || got != want {
			t.Errorf("%q gave %s and %v, want %s", policy, got, err, want)
		}
	}
	if _, err := withFirefoxRoots([]byte(`{"policies": `), 1); err == nil {
		t.Error("a file that is not JSON would be overwritten")
	}
}

func FuzzFirefoxPolicy(f *testing.F) {
	f.Add([]byte(`{"policies": {"Certificates": {"Install": ["own.pem", 1]}}}`))
	f.Fuzz(func(t *testing.T, policy []byte) {
		once, err := withFirefoxRoots(policy, 2)
		if err != nil {
			return
		}
		if twice, err := withFirefoxRoots(once, 2); err != nil || !bytes.Equal(once, twice) {
			t.Errorf("%s became %s, with %v", once, twice, err)
		}
	})
}
