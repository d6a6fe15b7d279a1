package credential

import (
	"net/http"
	"regexp"
	"strings"

	"github.com/airlock/airlock/pkg/policy"
)

// AWSVariables are where AWS's clients look for their keys.
var AWSVariables = []string{"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}

// Signature is what a request that is signed by AWS Signature Version 4 says of itself.
type Signature struct {
	AccessKeyID, Region, Service string
	// Headers are the names of those that were signed, in lower case.
	Headers []string
}

var signatureForm = regexp.MustCompile(
	`^AWS4-HMAC-SHA256 +Credential=([^/, ]+)/[0-9]{8}/([A-Za-z0-9_.-]{0,64})/([a-z0-9.-]{1,64})/aws4_request` +
		`[, ]+SignedHeaders=([^, ]+)[, ]+Signature=[0-9a-f]{64}$`)

// SignatureOf reads a request's Authorization header.
func SignatureOf(r *http.Request) (sig Signature, ok bool) {
	m := signatureForm.FindStringSubmatch(r.Header.Get("Authorization"))
	if m == nil {
		return sig, false
	}
	return Signature{AccessKeyID: m[1], Region: m[2], Service: m[3], Headers: strings.Split(m[4], ";")}, true
}

// signedFor also holds for a kind of signature that the broker cannot make, so that it can say so.
func signedFor(r *http.Request, s policy.Secret) bool {
	return s.Aws && strings.Contains(r.Header.Get("Authorization"), Placeholder(s.Name))
}
