package unread

import (
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/apierr"
)

// slowStream takes no message until read is closed.
type slowStream struct {
	grpc.ServerStream
	read chan struct{}
}

func (s slowStream) SendMsg(any) error {
	<-s.read
	return nil
}

func TestOnlyLargeRepliesPastTheLimitAreRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limit, stream := Limit(1<<20), slowStream{read: make(chan struct{})}
		results := make(chan error, 10)
		send := func(size int) {
			results <- limit(nil, stream, nil, func(_ any, stream grpc.ServerStream) error {
				return stream.SendMsg(&airlockv1.ReadFileResponse{Data: make([]byte, size)})
			})
		}
		for _, size := range []int{100_000, 100_000, 100_000, 100_000, 100} {
			go send(size)
			synctest.Wait()
		}
		if len(results) != 1 || !apierr.LimitReached.Has(<-results) {
			t.Fatal("want the fourth reply refused, and no other")
		}
		close(stream.read)
		synctest.Wait()
		send(300_000)
		for range 5 {
			if err := <-results; err != nil {
				t.Error(err)
			}
		}
	})
}
