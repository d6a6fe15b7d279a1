package egress

import (
	"errors"
	"net"
	"time"

	"github.com/miekg/dns"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/policy"
)

const (
	dnsPort    = 53
	ttlSeconds = 60
)

// answer asks no one, so no name that a guest makes up is ever seen outside.
func (s *sandbox) answer(wire []byte) []byte {
	defer daemon.Recover(s.life, "answer a lookup", nil)
	var query dns.Msg
	if query.Unpack(wire) != nil || query.Response {
		return nil
	}
	reply := new(dns.Msg).SetReply(&query)
	reply.RecursionAvailable, reply.Compress = true, true
	switch {
	case query.Opcode != dns.OpcodeQuery || len(query.Question) != 1:
		reply.Rcode = dns.RcodeNotImplemented
	case !s.lookups.Allow():
		reply.Rcode = dns.RcodeRefused
		s.journal.refuse(&airlockv1.EgressLogEntry{Protocol: "dns", Host: query.Question[0].Name}, policy.Verdict{Reason: "too many lookups a second"})
	default:
		reply.Answer, reply.Rcode = s.lookUp(query.Question[0])
	}
	wire, _ = reply.Pack() // It holds nothing that was not just unpacked.
	return wire
}

func (s *sandbox) lookUp(q dns.Question) ([]dns.RR, int) {
	name, valid := policy.Name(q.Name)
	if !valid {
		return nil, dns.RcodeNameError
	}
	if v := s.policy.Load().IfApproved().Lookup(name); !v.Allowed {
		// Resolvers ask for both kinds of address at once, and one entry says it all.
		if q.Qtype != dns.TypeAAAA && q.Qtype != dns.TypePTR {
			s.journal.refuse(&airlockv1.EgressLogEntry{Protocol: "dns", Host: name}, v)
		}
		return nil, dns.RcodeNameError
	}
	if q.Qtype != dns.TypeA || q.Qclass != dns.ClassINET {
		return nil, dns.RcodeSuccess
	}
	addr, err := s.names.addressOf(name, time.Now())
	if err != nil {
		return nil, dns.RcodeServerFailure
	}
	return []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: q.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: ttlSeconds}, A: addr.AsSlice()}}, dns.RcodeSuccess
}

// serveDatagrams answers from whichever address was asked, so any server in the
// guest's resolv.conf is this one.
func (s *sandbox) serveDatagrams(conn *net.UDPConn) {
	for buf := make([]byte, dns.DefaultMsgSize); ; {
		n, session, err := dns.ReadFromSessionUDP(conn, buf)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			continue
		}
		if reply := s.answer(buf[:n]); reply != nil {
			_, _ = dns.WriteToSessionUDP(conn, reply, session)
		}
		if s.lookups.Tokens() < 1 {
			time.Sleep(time.Millisecond) // A flood then overflows its socket, not our CPU.
		}
	}
}

func (s *sandbox) serveDNSStream(conn net.Conn) {
	defer conn.Close()
	for stream := (&dns.Conn{Conn: conn}); s.lookups.Tokens() >= 1; {
		_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
		query, err := stream.ReadMsgHeader(nil)
		if err != nil {
			return
		}
		reply := s.answer(query)
		if _, err := stream.Write(reply); err != nil || reply == nil {
			return
		}
	}
}
