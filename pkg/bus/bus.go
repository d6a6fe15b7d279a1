// Package bus carries the messages between schedulers and workers over NATS.
// It promises nothing: any message may be lost, repeated or late.
package bus

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/mtls"
)

// AnswerLife is far longer than anyone waits for the answer to one message.
const AnswerLife = 30 * time.Second

// ErrNobody means that the message reached no one, and so had no effect.
var ErrNobody = nats.ErrNoResponders

// ErrUnsendable means that NATS can never carry the message, so there is no use in sending it again.
var ErrUnsendable = errors.New("the message cannot be sent")

// Bus is a connection that heals itself.
type Bus struct{ conn *nats.Conn }

// Connect starts to connect, and keeps at it in the background. It signs in with
// the identity, unless the URL has credentials of its own.
func Connect(url string, id *mtls.Identity) (*Bus, error) {
	complain := func(_ *nats.Conn, err error) { slog.Warn("NATS refused or failed", "error", err) }
	rarely := rate.Sometimes{Interval: 10 * time.Second}
	options := []nats.Option{
		nats.Name(fmt.Sprint(id.Role(), " ", id.Name())), nats.CustomInboxPrefix(inbox(id.Role(), id.Name())),
		nats.RetryOnFailedConnect(true), nats.MaxReconnects(-1), nats.ReconnectWait(200 * time.Millisecond), nats.ReconnectJitter(100*time.Millisecond, 300*time.Millisecond),
		nats.ReconnectBufSize(-1), // A message that waited out an outage would only mislead.
		nats.PingInterval(5 * time.Second), nats.MaxPingsOutstanding(3),
		nats.IgnoreAuthErrorAbort(), // Credentials expire, and are renewed.
		nats.ErrorHandler(func(c *nats.Conn, _ *nats.Subscription, err error) { rarely.Do(func() { complain(c, err) }) }),
		nats.ReconnectErrHandler(func(c *nats.Conn, err error) { rarely.Do(func() { complain(c, err) }) }),
	}
	if !strings.Contains(url, "@") {
		options = append(options, signIn(id))
	}
	if strings.HasPrefix(url, "tls://") {
		roots, err := x509.SystemCertPool()
		if err != nil {
			return nil, err
		}
		roots.AddCert(id.Root())
		options = append(options, nats.Secure(&tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots}))
	}
	conn, err := nats.Connect(url, options...)
	if err != nil {
		return nil, fmt.Errorf("connect to NATS: %w", err)
	}
	return &Bus{conn}, nil
}

func signIn(id *mtls.Identity) nats.Option {
	return nats.UserJWT(func() (string, error) {
		jwt, _ := id.NATS()
		return jwt, nil
	}, func(nonce []byte) ([]byte, error) {
		_, seed := id.NATS()
		user, err := nkeys.FromSeed([]byte(seed))
		if err != nil {
			return nil, err
		}
		return user.Sign(nonce)
	})
}

// Close ends the connection.
func (b *Bus) Close() { b.conn.Close() }

// Ping returns once the server has answered, and so has all that we sent before.
func (b *Bus) Ping(timeout time.Duration) error {
	if !b.conn.IsConnected() {
		return nats.ErrConnectionReconnecting
	}
	return b.conn.FlushTimeout(timeout)
}

func (b *Bus) request(ctx context.Context, subject string, req, reply proto.Message) error {
	data, err := proto.Marshal(req)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnsendable, err)
	}
	msg, err := b.conn.RequestWithContext(ctx, subject, data)
	if errors.Is(err, nats.ErrMaxPayload) {
		return fmt.Errorf("%w: it has %d bytes, and the max_payload of NATS is %d", ErrUnsendable, len(data),
			b.conn.MaxPayload())
	}
	if errors.Is(err, nats.ErrReconnectBufExceeded) {
		err = fmt.Errorf("NATS is unreachable: %w", ErrNobody)
	}
	if err != nil {
		return err
	}
	return proto.Unmarshal(msg.Data, reply)
}

// respond sees the message through handle, in the background. A nil reply is not sent.
func respond[M proto.Message](msg *nats.Msg, handle func() M) {
	go func() {
		defer daemon.Recover(context.Background(), msg.Subject, nil)
		arrived, reply := time.Now(), handle()
		if !reply.ProtoReflect().IsValid() || time.Since(arrived) > AnswerLife/2 {
			return
		}
		data, err := proto.Marshal(reply)
		if err == nil {
			err = msg.Respond(data)
		}
		if err != nil {
			slog.Warn("an answer was not sent", "subject", msg.Subject, "error", err)
		}
	}()
}
