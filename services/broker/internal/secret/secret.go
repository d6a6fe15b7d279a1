// Package secret says what a secret of each kind may be, and how it is stored.
//
// A fixed value is sealed as it is. Credentials are sealed as the API's protobuf messages. All but the
// first kind have labels of their own, so that no earlier release can take one for a value and send it.
package secret

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/vault"
)

// The kinds, as the record has them.
const (
	Value  = "value"
	OAuth2 = "oauth2"
	AWS    = "aws"
	// A Source is a value with no hosts. A Reference has hosts, and sends the value of a Source.
	Source    = "source"
	Reference = "reference"
)

// Label is what a secret is sealed under.
func Label(tenant, name, kind string) string {
	label := fmt.Sprintf("the secret %q of %q", name, tenant)
	if kind == Value {
		return label
	}
	return label + " (" + kind + ", format 1)"
}

// TokenLabel is what an OAuth 2 secret's tokens are sealed under.
func TokenLabel(tenant, name string) string { return Label(tenant, name, "tokens") }

// OpenValue is for the kinds Value and Source. It fails unless the secret was sealed as the given kind.
func OpenValue(v *vault.Vault, s db.Secret, kind string) (string, error) {
	value, err := v.Unseal(s.Sealed, Label(s.TenantID, s.Name, kind))
	return string(value), err
}

// OpenCredentials is for the kinds OAuth2 and AWS.
func OpenCredentials(v *vault.Vault, s db.Secret, into proto.Message) error {
	data, err := v.Unseal(s.Sealed, Label(s.TenantID, s.Name, s.Kind))
	if err != nil {
		return err
	}
	return proto.Unmarshal(data, into)
}
