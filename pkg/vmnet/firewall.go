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
// connections that the host opened. The rules are stateless, so a guest has no
// connection table to fill.
func installFirewall() error {
	c, err := nftables.New()
	if err != nil {
		return err
	}
	table := c.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "airlock"})
	input := c.AddChain(&nftables.Chain{
		Name: "input", Table: table, Type: nftables.ChainTypeFilter,
		Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter,
	})
	rule := func(verdict expr.VerdictKind, matches ...[]expr.Any) {
		exprs := append(slices.Concat(matches...), &expr.Verdict{Kind: verdict})
		c.AddRule(&nftables.Rule{Table: table, Chain: input, Exprs: exprs})
	}
	onControl := meta(expr.MetaKeyIIFNAME, append([]byte(guest.Control.Tap), 0))
	tcp := meta(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_TCP})
	fromAgent := []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 0, Len: 2},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: binary.BigEndian.AppendUint16(nil, guest.AgentPort)},
	}
	const syn, ack = 0x02, 0x10
	notOpening := []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 13, Len: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{syn | ack}, Xor: []byte{0}},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: []byte{syn}},
	}
	rule(expr.VerdictAccept, onControl, tcp, fromAgent, notOpening)
	rule(expr.VerdictDrop, onControl)
	if err := c.Flush(); err != nil {
		return fmt.Errorf("install nftables rules: %w", err)
	}
	return nil
}

func meta(key expr.MetaKey, want []byte) []expr.Any {
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: want}}
}
