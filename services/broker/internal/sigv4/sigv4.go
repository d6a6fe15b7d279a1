// Package sigv4 signs again, with real keys, the requests that guests have signed with placeholders.
package sigv4

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/credential"
	"github.com/airlock/airlock/pkg/outbound"
)

const (
	hashHeader  = "X-Amz-Content-Sha256"
	tokenHeader = "X-Amz-Security-Token"

	// maxHashedBytes bounds a body that must be read whole, since its request does not state its hash.
	maxHashedBytes = 32 << 20
	hashStep       = 64 << 10
)

// SignatureBytes is the length of what Sign returns.
const SignatureBytes = 64

// Forms lists the texts in which an answer could echo what Sign adds, but for the signature.
func Forms(c *airlockv1.AwsCredentials) []string {
	// S3's errors quote the request's signed headers in spaced hex, too.
	return []string{c.AccessKeyId, c.SessionToken, fmt.Sprintf("% x", c.SessionToken)}
}

// Sign signs a request that is otherwise ready to be sent, for the region and service that its guest chose.
// A body that it must hold is charged to account until the request ends.
func Sign(
	r *http.Request, guest credential.Signature, c *airlockv1.AwsCredentials, account budget.Account,
) (signature string, err error) {
	hash, err := payloadHash(r, account)
	if err != nil {
		return "", err
	}
	r.Header.Del(tokenHeader)
	signed := toSign(r, guest)
	keys := aws.Credentials{AccessKeyID: c.AccessKeyId, SecretAccessKey: c.SecretAccessKey, SessionToken: c.SessionToken}
	// Each request gets a signer of its own, since one remembers keys by their ids, which any tenant can claim.
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = IsS3(guest.Service) })
	if err := signer.SignHTTP(r.Context(), keys, signed, hash, guest.Service, guest.Region, time.Now()); err != nil {
		return "", err
	}
	r.Host = signed.Host
	for _, name := range []string{"Authorization", "X-Amz-Date", tokenHeader} {
		if value := signed.Header.Get(name); value != "" {
			r.Header.Set(name, value)
		}
	}
	_, signature, _ = strings.Cut(r.Header.Get("Authorization"), "Signature=")
	return signature, nil
}

// IsS3 reports whether a service is S3, or one of its variants.
func IsS3(service string) bool {
	return service == "s3" || service == "s3express" || strings.HasPrefix(service, "s3-")
}

// MintsCredentials reports whether a service is known for answers that hold new keys, which masking cannot know.
func MintsCredentials(service string) bool {
	minting := []string{"sts", "iam", "s3express", "ecr", "ecr-public", "codeartifact", "lakeformation"}
	return slices.Contains(minting, service)
}

// IsHostOf reports whether a name is that of a service's own endpoint. Some stores also serve STS under their own.
func IsHostOf(service, name string) bool {
	return strings.Contains("."+name, "."+service+".") || strings.Contains("."+name, "."+service+"-")
}

// toSign copies what the signature is to cover: what the guest's did, and all that AWS insists on.
func toSign(r *http.Request, guest credential.Signature) *http.Request {
	path, _, _ := strings.Cut(r.URL.RequestURI(), "?")
	signed := &http.Request{
		Method: r.Method,
		Host:   r.Host,
		Header: http.Header{},
		// The signer takes the very bytes of a path only in this form.
		URL: &url.URL{Scheme: r.URL.Scheme, Host: r.URL.Host, Opaque: "//" + r.URL.Host + path, RawQuery: r.URL.RawQuery},
	}
	for name, values := range r.Header {
		lower := strings.ToLower(name)
		if strings.HasPrefix(lower, "x-amz-") || slices.Contains(guest.Headers, lower) && lower != "content-length" {
			signed.Header[name] = values
		}
	}
	if slices.Contains(guest.Headers, "content-length") {
		signed.ContentLength = r.ContentLength
	}
	return signed
}

// payloadHash may change the body, for one that needs no signatures of its own.
func payloadHash(r *http.Request, account budget.Account) (string, error) {
	switch stated := r.Header.Get(hashHeader); {
	case stated == "":
		return hashBody(r, account)
	case stated == signedChunks || stated == signedChunksAndTrailer:
		err := dropChunkSignatures(r, stated == signedChunksAndTrailer)
		return r.Header.Get(hashHeader), err
	case strings.HasPrefix(stated, "STREAMING-AWS4-"):
		return "", &outbound.RefusedError{Reason: fmt.Sprintf("a body of the kind %.60q cannot be signed again", stated)}
	default:
		return stated, nil // The host checks it against the body.
	}
}

func hashBody(r *http.Request, account budget.Account) (string, error) {
	tooLarge := &outbound.RefusedError{Reason: fmt.Sprintf(
		"a body of over %d MiB can be signed only if the request has %s", maxHashedBytes>>20, hashHeader)}
	if r.ContentLength > maxHashedBytes {
		return "", tooLarge
	}
	hash := sha256.New()
	var pieces []io.Reader
	var size, charged int64
	defer func() { context.AfterFunc(r.Context(), func() { account.Release(charged) }) }()
	for more := r.Body != nil; more; {
		if err := account.Take(hashStep); err != nil {
			return "", &outbound.RefusedError{Reason: apierr.Message(err)}
		}
		charged += hashStep
		piece, err := io.ReadAll(io.LimitReader(r.Body, hashStep))
		if err != nil {
			return "", err
		}
		if size += int64(len(piece)); size > maxHashedBytes {
			return "", tooLarge
		}
		hash.Write(piece)
		pieces = append(pieces, bytes.NewReader(piece))
		more = len(piece) == hashStep
	}
	setBody(r, io.MultiReader(pieces...), size)
	return fmt.Sprintf("%x", hash.Sum(nil)), nil
}

// setBody takes -1 for a length that is not known.
func setBody(r *http.Request, body io.Reader, length int64) {
	r.Body = io.NopCloser(body)
	r.ContentLength = length
	r.TransferEncoding = nil
	if length == 0 {
		r.Body = nil
	}
}
