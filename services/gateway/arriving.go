package gateway

import (
	"net"
	"net/netip"

	"github.com/airlock/airlock/pkg/budget"
	"github.com/airlock/airlock/pkg/grpcmeter"
)

// meteredListener charges gRPC's clients for the messages that they have begun and not finished.
// A connection has no tenant, so it is clients' addresses that share the budget.
type meteredListener struct {
	net.Listener
	budget *budget.Budget
}

func (l meteredListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	from, _ := netip.ParseAddrPort(conn.RemoteAddr().String()) // All callers over a Unix socket count as one.
	address := from.Addr().Unmap()
	// One IPv6 client has a whole network of 64 bits.
	network, _ := address.Prefix(min(address.BitLen(), 64))
	account := l.budget.Account(network.String(), "")
	return grpcmeter.Server(conn, func() budget.Account { return account }), nil
}
