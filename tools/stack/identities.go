package stack

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/authority"
	"github.com/airlock/airlock/pkg/confine"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/natsserver"
)

// firstLife is that of the identities that we issue. Services renew their own.
const firstLife = 30 * 24 * time.Hour

// makeAuthority makes a new one at each start, since all its services start with it.
func (p *plan) makeAuthority() error {
	file, err := authority.Generate()
	if err == nil {
		p.authority, err = authority.Parse(file)
	}
	return errors.Join(err, writeFor(p.user(userScheduler), p.authorityFile(), file))
}

func (p *plan) authorityFile() string { return filepath.Join(p.runDir(), "authority.pem") }

// writeFor replaces a file by one that only uid can read. Its folder must be ours.
func writeFor(uid int, path string, data []byte) error {
	if err := errors.Join(os.WriteFile(path+".new", data, 0o400), os.Chown(path+".new", uid, uid)); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// issue returns a folder with a service's identity, in which it can renew that.
func (p *plan) issue(s service) (string, error) {
	dir := filepath.Join(p.runDir(), s.name())
	file, err := p.authority.Issue(s.role, cmp.Or(s.worker, "local"), firstLife)
	if err = cmp.Or(err, os.Mkdir(dir, 0o700)); err != nil {
		return "", err
	}
	return dir, errors.Join(writeFor(s.uid, filepath.Join(dir, "identity.pem"), file), os.Chown(dir, s.uid, s.uid))
}

// dial calls a service as a gateway would.
func (p *plan) dial(address string, role mtls.Role) (*grpc.ClientConn, error) {
	identity, err := p.authority.Identity(mtls.Gateway, "supervisor", firstLife)
	if err != nil {
		return nil, err
	}
	return identity.Dial(address, role)
}

func (p *plan) startNATS() (url string, err error) {
	config, err := p.authority.NATSConfig()
	if err != nil {
		return "", err
	}
	s, err := natsserver.Start(config, natsserver.AnyPort)
	if err != nil {
		return "", err
	}
	p.undo = append(p.undo, s.Shutdown)
	return s.ClientURL(), nil
}

// tlsSettings gives the gateway copies of the operator's certificate and key, which
// its user can read, and keeps them up to date.
func (p *plan) tlsSettings() (env []string, binds []confine.Bind, err error) {
	certFile, keyFile := os.Getenv("AIRLOCK_TLS_CERT_FILE"), os.Getenv("AIRLOCK_TLS_KEY_FILE")
	if certFile == "" && keyFile == "" {
		return nil, nil, nil
	}
	dir := filepath.Join(p.runDir(), "tls")
	var last []byte
	refresh := func() error {
		cert, err1 := os.ReadFile(certFile)
		key, err2 := os.ReadFile(cmp.Or(keyFile, certFile))
		_, err3 := tls.X509KeyPair(cert, key)
		if err := cmp.Or(err1, err2, err3); err != nil {
			return fmt.Errorf("AIRLOCK_TLS_CERT_FILE and AIRLOCK_TLS_KEY_FILE: %w", err)
		}
		pair := cert
		if !bytes.Equal(cert, key) {
			pair = slices.Concat(cert, []byte("\n"), key)
		}
		if bytes.Equal(pair, last) {
			return nil
		}
		last = pair
		return writeFor(p.user(userGateway), filepath.Join(dir, "gateway.pem"), pair)
	}
	if err := errors.Join(os.Mkdir(dir, 0o755), refresh()); err != nil {
		return nil, nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	p.undo = append(p.undo, stop)
	go func() {
		rarely := rate.Sometimes{Interval: time.Hour}
		for daemon.Sleep(ctx, 2*time.Second) {
			if err := refresh(); err != nil {
				rarely.Do(func() { slog.Warn("the last good certificate is kept", "error", err) })
			}
		}
	}()
	return []string{"AIRLOCK_TLS_CERT_FILE=" + sandboxedTmp + "/tls/gateway.pem"}, []confine.Bind{{Source: dir, Target: "tls"}}, nil
}
