// Package mocknet is a small internet for tests and benchmarks: a resolver and
// hosts, with certificates, inside a network namespace that leads nowhere else.
package mocknet

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/miekg/dns"

	"github.com/airlock/airlock/pkg/outbound"
)

// The hosts' addresses. Every name is at Shared, unless its first label is
// "other", "closed" or "mapped" (Closed, inside IPv6), or "missing".
const (
	Shared = "10.77.0.1"
	Other  = "10.77.0.2"
	// Closed lies outside what Settings open.
	Closed = "10.78.0.1"
)

// Net is the resolver and the authority. It lasts as long as the program.
type Net struct {
	// Settings make a stack use it.
	Settings []string
	Roots    *x509.CertPool

	root    *x509.Certificate
	key     *ecdsa.PrivateKey
	queries sync.Map
}

// Start keeps the authority's certificate in dir.
func Start(dir string) (*Net, error) {
	if os.Getenv(isolatedVariable) == "" {
		return nil, errors.New("mock hosts need Isolate")
	}
	n := &Net{Roots: x509.NewCertPool()}
	var err error
	if n.key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, err
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "mock root"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	der, err := n.sign(template, template)
	if err != nil {
		return nil, err
	}
	if n.root, err = x509.ParseCertificate(der); err != nil {
		return nil, err
	}
	n.Roots.AddCert(n.root)
	resolver, err := net.ListenPacket("udp", Shared+":0")
	if err != nil {
		return nil, err
	}
	go func() {
		_ = (&dns.Server{PacketConn: resolver, Handler: dns.HandlerFunc(n.resolve)}).ActivateAndServe()
	}()
	file := filepath.Join(dir, "mock-root.pem")
	n.Settings = []string{"AIRLOCK_EGRESS_RESOLVER=" + resolver.LocalAddr().String(), "AIRLOCK_EGRESS_ALLOW_PRIVATE=10.77.0.0/24", "AIRLOCK_EGRESS_CA_FILE=" + file}
	return n, os.WriteFile(file, n.RootPEM(), 0o644)
}

// RootPEM is the authority's certificate.
func (n *Net) RootPEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: n.root.Raw})
}

func (n *Net) sign(template, parent *x509.Certificate) ([]byte, error) {
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour)
	return x509.CreateCertificate(rand.Reader, template, parent, n.key.Public(), n.key)
}

func (n *Net) resolve(w dns.ResponseWriter, query *dns.Msg) {
	q, reply := query.Question[0], new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	n.queries.Store(strings.ToLower(strings.TrimSuffix(q.Name, ".")), true)
	label, _, _ := strings.Cut(q.Name, ".")
	head := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET}
	switch {
	case label == "missing":
		reply.Rcode = dns.RcodeNameError
	case label == "mapped" && q.Qtype == dns.TypeAAAA:
		reply.Answer = []dns.RR{&dns.AAAA{Hdr: head, AAAA: net.ParseIP(Closed)}}
	case label != "mapped" && q.Qtype == dns.TypeA:
		reply.Answer = []dns.RR{&dns.A{Hdr: head, A: net.ParseIP(cmp.Or(map[string]string{"other": Other, "closed": Closed}[label], Shared))}}
	}
	_ = w.WriteMsg(reply)
}

// Queried reports whether the resolver has ever been asked for a name.
func (n *Net) Queried(name string) bool {
	_, asked := n.queries.Load(name)
	return asked
}

// TLS has a certificate for whatever name is asked for, as a CDN would. That for
// a name whose first label is "impostor" is for another.
func (n *Net) TLS() *tls.Config {
	return &tls.Config{GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		leaf := &x509.Certificate{DNSNames: []string{strings.TrimPrefix(cmp.Or(hello.ServerName, "default.test"), "impostor.")}}
		leaf.IPAddresses = []net.IP{net.ParseIP(Shared), net.ParseIP(Other)}
		der, err := n.sign(leaf, n.root)
		return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: n.key}, err
	}}
}

// Serve runs handler on ports 80 and 8080, and with TLS on 443 and 8443, of all
// the hosts. connected is told the address of each connection that arrives.
func (n *Net) Serve(handler http.Handler, connected func(address string)) (io.Closer, error) {
	server := &http.Server{Handler: handler, Protocols: new(http.Protocols), ErrorLog: outbound.Quiet,
		ConnState: func(c net.Conn, state http.ConnState) {
			if state == http.StateNew {
				connected(c.LocalAddr().String())
			}
		}}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	listeners := closers{server}
	for _, port := range []string{"443", "8443", "80", "8080"} {
		listener, err := net.Listen("tcp4", ":"+port)
		if err != nil {
			return nil, errors.Join(err, listeners.Close())
		}
		if listeners = append(listeners, listener); strings.HasSuffix(port, "443") {
			config := n.TLS()
			config.NextProtos = []string{"h2", "http/1.1"}
			listener = tls.NewListener(listener, config)
		}
		go func() { _ = server.Serve(listener) }()
	}
	return listeners, nil
}

type closers []io.Closer

func (all closers) Close() error {
	for _, c := range all {
		_ = c.Close() // The server has closed those that it got to.
	}
	return nil
}
