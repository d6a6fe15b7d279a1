package gateway

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// certificateRecheck is how soon a renewed certificate is served.
const certificateRecheck = time.Second

// tlsFromEnv gives nil if the operator has named no certificate.
func tlsFromEnv() (*tls.Config, error) {
	certFile, keyFile := os.Getenv("AIRLOCK_TLS_CERT_FILE"), os.Getenv("AIRLOCK_TLS_KEY_FILE")
	if certFile == "" && keyFile == "" {
		return nil, nil
	}
	var current atomic.Pointer[tls.Certificate]
	load := func() error {
		cert, err := tls.LoadX509KeyPair(certFile, cmp.Or(keyFile, certFile))
		if err != nil {
			return fmt.Errorf("AIRLOCK_TLS_CERT_FILE and AIRLOCK_TLS_KEY_FILE: %w", err)
		}
		current.Store(&cert)
		return nil
	}
	recheck := rate.Sometimes{Interval: certificateRecheck}
	return &tls.Config{
		MinVersion: tls.VersionTLS12,
		// HTTP/2 leads to gRPC's server, so it is only for those who offer nothing else.
		NextProtos: []string{"http/1.1", "h2"},
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			recheck.Do(func() {
				if err := load(); err != nil {
					slog.Warn("the last good certificate is kept", "error", err)
				}
			})
			return current.Load(), nil
		},
	}, load()
}

func fromThisMachine(conn net.Conn) bool {
	local, isTCP := conn.LocalAddr().(*net.TCPAddr)
	remote, _ := conn.RemoteAddr().(*net.TCPAddr)
	return !isTCP || remote.IP.IsLoopback() || remote.IP.Equal(local.IP)
}
