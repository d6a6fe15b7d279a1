package outbound

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"
)

// From RFC 8305.
const (
	// resolutionDelay is how long IPv4 addresses wait for the IPv6 ones.
	resolutionDelay = 50 * time.Millisecond
	// attemptDelay is how long an address has to itself before the next is tried too.
	attemptDelay = 250 * time.Millisecond
)

// addressQueue gives out the two families in turn, IPv6 first.
type addressQueue struct {
	waiting []netip.Addr
	last    netip.Addr
}

func (q *addressQueue) next() netip.Addr {
	i := max(0, slices.IndexFunc(q.waiting, func(addr netip.Addr) bool { return addr.Is6() != q.last.Is6() }))
	q.last = q.waiting[i]
	q.waiting = slices.Delete(q.waiting, i, i+1)
	return q.last
}

type attempt struct {
	conn net.Conn
	addr netip.Addr
	err  error
}

// race connects to addresses as they are found, as RFC 8305 says, and keeps the first connection.
func (d *Dialer) race(ctx context.Context, port uint16, answers <-chan answer) (net.Conn, netip.Addr, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		queue                 addressQueue
		running               int
		lookupErr, attemptErr error
		// delay is nil while the next attempt may start at once.
		delay <-chan time.Time
	)
	attempts := make(chan attempt)
	for {
		if delay == nil && len(queue.waiting) > 0 {
			go d.try(ctx, netip.AddrPortFrom(queue.next(), port), attempts)
			running++
			delay = time.After(attemptDelay)
		}
		if answers == nil && running == 0 && len(queue.waiting) == 0 {
			return nil, netip.Addr{}, cmp.Or(attemptErr, lookupErr)
		}
		select {
		case a, more := <-answers:
			first := lookupErr == nil && len(queue.waiting) == 0
			queue.waiting = append(queue.waiting, a.permitted...)
			lookupErr = moreTelling(lookupErr, a.err)
			if !more {
				answers = nil
			}
			if !queue.last.IsValid() {
				delay = nil
				if first && len(a.permitted) > 0 && a.permitted[0].Is4() {
					delay = time.After(resolutionDelay)
				}
			}
		case <-delay:
			delay = nil
		case a := <-attempts:
			if a.err == nil {
				return a.conn, a.addr, nil
			}
			running--
			delay = nil
			// A host without IPv6 fails there at once, which says nothing of the target.
			if attemptErr == nil || a.addr.Is4() {
				attemptErr = a.err
			}
		case <-ctx.Done():
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				return nil, netip.Addr{}, errTimeout
			}
			return nil, netip.Addr{}, ctx.Err()
		}
	}
}

var errTimeout = errors.New("i/o timeout")

// try closes its connection if the race is over by then.
func (d *Dialer) try(ctx context.Context, to netip.AddrPort, attempts chan<- attempt) {
	conn, err := d.connect(ctx, to.String())
	select {
	case attempts <- attempt{conn, to.Addr(), err}:
	case <-ctx.Done():
		if err == nil {
			conn.Close()
		}
	}
}
