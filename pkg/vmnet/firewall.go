package vmnet

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/guest"
)

// installFirewall lets nothing in on the control link but the agent's side of
// connections that the host opened, and steers all other new connections to the
// egress gateway. The rules are stateless, so a guest has no connection table to fill.
func installFirewall() error {
	c, err := nftables.New()
	if err != nil {
		return err
	}
	table := c.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "airlock"})
	chain := func(name string, hook *nftables.ChainHook, rules ...[]expr.Any) {
		ch := c.AddChain(&nftables.Chain{Name: name, Table: table, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityFilter})
		for _, exprs := range rules {
			c.AddRule(&nftables.Rule{Table: table, Chain: ch, Exprs: exprs})
		}
	}
	var (
		onControl  = meta(expr.MetaKeyIIFNAME, append([]byte(guest.Control.Tap), 0))
		onWorkload = meta(expr.MetaKeyIIFNAME, append([]byte(guest.Workload.Tap), 0))
		ipv4       = meta(expr.MetaKeyNFPROTO, []byte{unix.NFPROTO_IPV4})
		tcp        = meta(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_TCP})
		icmp       = meta(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_ICMP})
		fromAgent  = field(expr.PayloadBaseTransportHeader, sourcePort, expr.CmpOpEq, binary.BigEndian.AppendUint16(nil, guest.AgentPort))
		forged     = field(expr.PayloadBaseNetworkHeader, sourceAddress, expr.CmpOpNeq, guest.Workload.Guest.AsSlice())
		toAgent    = field(expr.PayloadBaseNetworkHeader, destinationAddress, expr.CmpOpEq, guest.Control.Guest.AsSlice())

		accept = []expr.Any{&expr.Verdict{Kind: expr.VerdictAccept}}
		drop   = []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}}
		reject = []expr.Any{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED}}
		steer  = []expr.Any{
			&expr.Immediate{Register: 1, Data: binary.BigEndian.AppendUint16(nil, egressPort)},
			&expr.TProxy{Family: unix.NFPROTO_IPV4, TableFamily: unix.NFPROTO_INET, RegPort: 1},
		}
	)
	chain("arrival", nftables.ChainHookPrerouting,
		slices.Concat(onControl, tcp, fromAgent, opening(expr.CmpOpNeq), accept),
		slices.Concat(onControl, drop),
		slices.Concat(onWorkload, ipv4, forged, drop),
		// The one address that is not local here, and would be dropped in silence.
		slices.Concat(onWorkload, ipv4, toAgent, reject),
		// Only a connection's first packet needs steering; the rest find its socket.
		slices.Concat(ipv4, tcp, opening(expr.CmpOpEq), steer),
	)
	// Or the namespace itself would answer a ping to any address.
	chain("input", nftables.ChainHookInput, slices.Concat(onWorkload, icmp, reject))
	if err := c.Flush(); err != nil {
		return fmt.Errorf("install nftables rules: %w", err)
	}
	return nil
}

// Offsets into the headers of TCP and IPv4.
const (
	sourcePort         = 0
	tcpFlags           = 13
	sourceAddress      = 12
	destinationAddress = 16
)

func field(base expr.PayloadBase, offset uint32, is expr.CmpOp, value []byte) []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: uint32(len(value))},
		&expr.Cmp{Op: is, Register: 1, Data: value},
	}
}

// opening tests for the first packet of a TCP connection.
func opening(is expr.CmpOp) []expr.Any {
	const syn, ack = 0x02, 0x10
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: tcpFlags, Len: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{syn | ack}, Xor: []byte{0}},
		&expr.Cmp{Op: is, Register: 1, Data: []byte{syn}},
	}
}

func meta(key expr.MetaKey, want []byte) []expr.Any {
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: want}}
}
