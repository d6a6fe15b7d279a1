package objects

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go"
)

// AbortUploads drops the parts of the unfinished uploads below a prefix that began before a time.
// A bucket keeps those, unlisted and billed, after a cut or a crash. Other stores have none.
func AbortUploads(ctx context.Context, store Store, prefix string, before time.Time) error {
	b, ok := store.(bucket)
	if !ok {
		return nil
	}
	pages := s3.NewListMultipartUploadsPaginator(b.client, &s3.ListMultipartUploadsInput{
		Bucket: &b.name,
		Prefix: new(b.prefix + prefix),
	})
	for pages.HasMorePages() {
		page, err := pages.NextPage(ctx)
		if isNoUpload(err) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("list the unfinished uploads: %w", err)
		}
		for _, upload := range page.Uploads {
			if err := b.abortIfOld(ctx, upload, before); err != nil && !isNoUpload(err) {
				return fmt.Errorf("abort the upload of %s: %w", aws.ToString(upload.Key), err)
			}
		}
	}
	return nil
}

func (b bucket) abortIfOld(ctx context.Context, upload types.MultipartUpload, before time.Time) error {
	began := upload.Initiated
	// SeaweedFS gives no such time, but has one for each part.
	if began == nil {
		listed, err := b.client.ListParts(ctx, &s3.ListPartsInput{Bucket: &b.name, Key: upload.Key, UploadId: upload.UploadId})
		if err != nil || len(listed.Parts) == 0 {
			return err
		}
		began = listed.Parts[0].LastModified
	}
	if began == nil || !began.Before(before) {
		return nil
	}
	_, err := b.client.AbortMultipartUpload(ctx,
		&s3.AbortMultipartUploadInput{Bucket: &b.name, Key: upload.Key, UploadId: upload.UploadId})
	return err
}

func isNoUpload(err error) bool {
	refusal, refused := errors.AsType[smithy.APIError](err)
	return refused && refusal.ErrorCode() == "NoSuchUpload"
}
