package worker

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/objects"
)

// openStore gives a store that is written through a scheduler's signatures, if the settings say so.
func openStore(ctx context.Context, env environment, scheduler fleetv1.HostServiceClient) (objects.Store, error) {
	store, err := objects.Open(ctx, env.blobURL)
	if err != nil || !env.readOnlyKey {
		return store, err
	}
	store, err = objects.WithSignedWrites(store, func(ctx context.Context, key string) (objects.Permit, error) {
		return askToWrite(ctx, scheduler, key)
	})
	if err != nil {
		return nil, fmt.Errorf("AIRLOCK_BLOB_READ_ONLY: %w", err)
	}
	return store, nil
}

// askToWrite rides out a scheduler's restart.
func askToWrite(ctx context.Context, scheduler fleetv1.HostServiceClient, key string) (objects.Permit, error) {
	const tries = 4
	for try := 1; ; try++ {
		resp, err := scheduler.SignWrite(ctx, &fleetv1.SignWriteRequest{Key: key}, grpc.WaitForReady(true))
		if err == nil {
			return objects.Permit{URL: resp.Url, Headers: resp.Headers}, nil
		}
		if apierr.Forbidden.Has(err) || try == tries || !daemon.Sleep(ctx, 250*time.Millisecond<<try) {
			return objects.Permit{}, fmt.Errorf("no scheduler signed the write: %s", apierr.Message(err))
		}
	}
}
