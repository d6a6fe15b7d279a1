package egress

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/time/rate"
)

const (
	defaultMiBPerSecond = 1024
	// meterStep is the most that passes at once.
	meterStep = 1 << 20
)

// meters limit the bytes of all a sandbox's connections together, each way.
type meters struct{ sent, received *rate.Limiter }

func newMeters(bytesPerSecond int) meters {
	burst := max(meterStep, bytesPerSecond/4)
	return meters{rate.NewLimiter(rate.Limit(bytesPerSecond), burst), rate.NewLimiter(rate.Limit(bytesPerSecond), burst)}
}

// meteredConn is a guest's connection.
type meteredConn struct {
	*trackedConn
	meters
	life context.Context
}

func (c meteredConn) Read(p []byte) (int, error) {
	n, err := c.trackedConn.Read(p[:min(len(p), meterStep)])
	return n, cmp.Or(err, c.sent.WaitN(c.life, n))
}

func (c meteredConn) Write(p []byte) (written int, err error) {
	for step := range slices.Chunk(p, meterStep) {
		if err := c.received.WaitN(c.life, len(step)); err != nil {
			return written, err
		}
		n, err := c.trackedConn.Write(step)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}
