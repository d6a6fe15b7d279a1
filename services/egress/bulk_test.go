package egress

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"golang.org/x/sync/semaphore"
)

// A host sends bursts, and after each waits until the guest has all of it. So a byte that is held back hangs the test.
func TestBulkPathsKeepEveryByteAndHoldNoneBack(t *testing.T) {
	for seed := range uint64(8) {
		random := rand.New(rand.NewPCG(seed, 0))
		host, fromHost := net.Pipe()
		toGuest, guest := net.Pipe()
		_ = guest.SetDeadline(time.Now().Add(time.Minute))
		out := &cork{Conn: toGuest}
		buffers := semaphore.NewWeighted(1)
		body := &bulkAware{ReadCloser: &readAhead{Conn: fromHost, buffers: buffers}, out: out}
		go func() {
			defer toGuest.Close()
			defer body.Close()
			_, _ = io.CopyBuffer(struct{ io.Writer }{out}, body, make([]byte, 64<<10))
		}()
		for sent := 0; sent < 4*bulkBytes; {
			burst := make([]byte, 1+random.IntN(1<<random.IntN(20)))
			_, _ = rand.NewChaCha8([32]byte{byte(sent)}).Read(burst)
			sent += len(burst)
			last := sent >= 4*bulkBytes
			go func() {
				_, _ = host.Write(burst)
				if last {
					host.Close()
				}
			}()
			got := make([]byte, len(burst))
			if _, err := io.ReadFull(guest, got); err != nil || !bytes.Equal(got, burst) {
				t.Fatalf("seed %d: the burst up to byte %d differs (%v)", seed, sent, err)
			}
		}
		if rest, err := io.ReadAll(guest); len(rest) > 0 || err != nil {
			t.Fatalf("seed %d: %d more bytes came, and %v", seed, len(rest), err)
		}
		if !buffers.TryAcquire(1) {
			t.Errorf("seed %d: a buffer was not given back", seed)
		}
	}
}
