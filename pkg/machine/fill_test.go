package machine

import (
	"slices"
	"testing"

	"github.com/airlock/airlock/pkg/layer"
)

func TestABatchStaysWithinTheRoomThatIsLeft(t *testing.T) {
	const halfMiB = 128
	lacking := slices.Repeat([]layer.Chunk{{Pages: halfMiB}}, 100)
	for room, want := range map[int64]int{-1: 0, 1: 0, 1 << 20: 2, 3<<19 - 1: 2, 1 << 40: fillBatch} {
		if got := len(batchWithin(lacking, room)); got != want {
			t.Errorf("with room for %d bytes, %d chunks are fetched, and not %d", room, got, want)
		}
	}
}
