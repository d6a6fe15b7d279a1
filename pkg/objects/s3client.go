package objects

import (
	"context"
	"errors"
	"net/http"
	"net/url"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/smithy-go/middleware"
	smithyhttp "github.com/aws/smithy-go/transport/http"
	"gocloud.dev/blob"
	"gocloud.dev/blob/s3blob"
)

// openS3 gives a bucket whose client also suits the stores that differ from Amazon's.
func openS3(ctx context.Context, u *url.URL) (*blob.Bucket, *s3.Client, error) {
	// The opener reads the URL's settings, but takes no options for the client that it makes.
	opener := new(s3blob.URLOpener)
	plain, err := opener.OpenBucketURL(ctx, u)
	if err != nil {
		return nil, nil, err
	}
	defer plain.Close()
	var client *s3.Client
	if !plain.As(&client) {
		return nil, nil, errors.New("the bucket has no S3 client")
	}
	client = s3.New(client.Options(), func(o *s3.Options) {
		o.Retryer = throttleRetryer{o.Retryer}
		o.APIOptions = append(o.APIOptions, leaveEncodingUnsigned)
	})
	b, err := s3blob.OpenBucket(ctx, client, u.Host, &opener.Options)
	return b, client, err
}

// newSigner leaves out our changes to a request, which are for one that is sent.
func newSigner(client *s3.Client) *s3.PresignClient {
	return s3.NewPresignClient(s3.New(client.Options(), func(o *s3.Options) { o.APIOptions = nil }))
}

// throttleRetryer also retries after 429, which Cloudflare R2 and Google give where Amazon gives 503.
type throttleRetryer struct{ aws.Retryer }

func (r throttleRetryer) IsErrorRetryable(err error) bool {
	answer, answered := errors.AsType[*smithyhttp.ResponseError](err)
	return answered && answer.HTTPStatusCode() == http.StatusTooManyRequests || r.Retryer.IsErrorRetryable(err)
}

// leaveEncodingUnsigned is for Google's store, which changes Accept-Encoding before it checks the signature.
func leaveEncodingUnsigned(stack *middleware.Stack) error {
	const name, signing = "Accept-Encoding", "Signing"
	drop := changeHeader("DropEncoding", func(h http.Header) { h.Del(name) })
	if err := stack.Finalize.Insert(drop, signing, middleware.Before); err != nil {
		return err
	}
	// Or Go would ask for gzip.
	restore := changeHeader("RestoreEncoding", func(h http.Header) { h.Set(name, "identity") })
	return stack.Finalize.Insert(restore, signing, middleware.After)
}

func changeHeader(id string, change func(http.Header)) middleware.FinalizeMiddleware {
	return middleware.FinalizeMiddlewareFunc(id, func(
		ctx context.Context, in middleware.FinalizeInput, next middleware.FinalizeHandler,
	) (middleware.FinalizeOutput, middleware.Metadata, error) {
		if req, ok := in.Request.(*smithyhttp.Request); ok {
			change(req.Header)
		}
		return next.HandleFinalize(ctx, in)
	})
}
