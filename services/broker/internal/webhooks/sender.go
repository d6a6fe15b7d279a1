package webhooks

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/outbound"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/services/broker/internal/db"
	"github.com/airlock/airlock/services/broker/internal/vault"
)

const (
	pollInterval = 250 * time.Millisecond
	// maxWebhooks are served by a broker at a time, each with up to batchSize requests.
	maxWebhooks = 1024
	batchSize   = 16
	// A broker starts new batches for turnTime, and then lets other webhooks have their turns.
	turnTime     = 5 * time.Second
	sendDeadline = 15 * time.Second
	leaseTime    = turnTime + sendDeadline + 10*time.Second
	// failurePause keeps the backlog of a receiver that is down from being tried all at once.
	failurePause = 5 * time.Second

	maxQueueBytes = 64 << 20
	maxAge        = 72 * time.Hour
	pruneInterval = time.Minute

	// maxAnswerBytes of an answer are read, so that its connection can be used again.
	maxAnswerBytes  = 64 << 10
	maxProblemBytes = 300
)

// Sender sends the events that are due. Each webhook has a goroutine of its own, so none waits for another.
type Sender struct {
	DB     *db.Queries
	Vault  *vault.Vault
	Dialer *outbound.Dialer

	serving atomic.Int32
}

// Run sends until ctx ends.
func (s *Sender) Run(ctx context.Context) {
	var work sync.WaitGroup
	defer work.Wait()
	work.Go(func() { s.keepPruning(ctx) })
	for failing := false; daemon.Sleep(ctx, pollInterval); {
		due, err := s.leaseDue(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("webhooks wait for the database", "error", err)
		}
		failing = err != nil
		for _, hook := range due {
			s.serving.Add(1)
			work.Go(func() {
				defer s.serving.Add(-1)
				defer daemon.Recover(ctx, "send to a webhook", nil)
				if err := s.serve(ctx, hook); err != nil {
					slog.Warn("a webhook's events will be sent again", "webhook", hook.ID, "error", err)
				}
			})
		}
	}
}

func (s *Sender) leaseDue(ctx context.Context) ([]db.WebhookLeaseDueRow, error) {
	ctx, cancel := context.WithTimeout(ctx, turnTime)
	defer cancel()
	room := maxWebhooks - s.serving.Load()
	return s.DB.WebhookLeaseDue(ctx, db.WebhookLeaseDueParams{LeaseSeconds: leaseTime.Seconds(), Most: room})
}

func (s *Sender) keepPruning(ctx context.Context) {
	for daemon.Sleep(ctx, pruneInterval) {
		err := s.DB.DeliveryPrune(ctx, db.DeliveryPruneParams{KeptBytes: maxQueueBytes, Before: time.Now().Add(-maxAge)})
		if err != nil && ctx.Err() == nil {
			slog.Warn("webhooks' queues were not pruned", "error", err)
		}
	}
}

// receiver is where one webhook's events go.
type receiver struct {
	url    string
	signer *standardwebhooks.Webhook
	client *http.Client
}

func (s *Sender) receiverOf(hook db.WebhookLeaseDueRow) (*receiver, error) {
	secret, err := s.Vault.Unseal(hook.Sealed, Label(hook.ID))
	if err != nil {
		return nil, err
	}
	signer, err := standardwebhooks.NewWebhook(string(secret))
	if err != nil {
		return nil, err
	}
	tenantCap, err := policy.ReadCap(hook.EgressCap)
	if err != nil {
		return nil, err
	}
	rules, err := policy.Compile(&fleetv1.Policy{Cap: tenantCap})
	if err != nil {
		return nil, err
	}
	return &receiver{url: hook.Url, signer: signer, client: s.Dialer.NewClient(rules, sendDeadline)}, nil
}

// serve is one turn of a webhook whose lease this broker has. When life ends, it hands the lease back.
func (s *Sender) serve(life context.Context, hook db.WebhookLeaseDueRow) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(life), leaseTime)
	defer cancel()
	to, err := s.receiverOf(hook)
	if err != nil {
		return err
	}
	defer to.client.CloseIdleConnections()
	release := db.WebhookReleaseParams{ID: hook.ID, BusyTime: hook.BusyTime}
	for start := time.Now(); time.Since(start) < turnTime && life.Err() == nil; {
		batch, err := s.DB.DeliveryListDue(ctx, db.DeliveryListDueParams{WebhookID: hook.ID, Most: batchSize})
		if err != nil {
			return err
		}
		if len(batch) == 0 {
			break
		}
		var sent, failed []int64
		sent, failed, release.Problem = to.sendAll(life, batch)
		if err := errors.Join(s.DB.DeliveryDelete(ctx, sent), s.DB.DeliveryPostpone(ctx, failed)); err != nil {
			return err
		}
		if len(failed) == batchSize {
			release.PauseSeconds = failurePause.Seconds()
			break
		}
	}
	return s.DB.WebhookRelease(ctx, release)
}

// sendAll sorts a batch's numbers by outcome, and says why one of the failures happened.
func (r *receiver) sendAll(ctx context.Context, batch []db.Delivery) (sent, failed []int64, problem string) {
	errs := make([]error, len(batch))
	var sending sync.WaitGroup
	for i, delivery := range batch {
		sending.Go(func() { errs[i] = r.send(ctx, delivery) })
	}
	sending.Wait()
	for i, err := range errs {
		if err == nil {
			sent = append(sent, batch[i].Seq)
			continue
		}
		failed = append(failed, batch[i].Seq)
		problem = outbound.Printable(err.Error())
	}
	return sent, failed, problem[:min(len(problem), maxProblemBytes)]
}

func (r *receiver) send(ctx context.Context, d db.Delivery) (err error) {
	defer daemon.Recover(ctx, "send an event", &err)
	now := time.Now()
	signature, err := r.signer.Sign(d.EventID, now, []byte(d.Payload))
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, r.url, strings.NewReader(d.Payload))
	if err != nil {
		return outbound.WithoutURL(err)
	}
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("User-Agent", "Airlock")
	req.Header.Set(standardwebhooks.HeaderWebhookID, d.EventID)
	req.Header.Set(standardwebhooks.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	req.Header.Set(standardwebhooks.HeaderWebhookSignature, signature)
	resp, err := r.client.Do(req)
	if err != nil {
		return fmt.Errorf("it was not reached: %w", outbound.WithoutURL(err))
	}
	defer resp.Body.Close()
	_, _ = io.CopyN(io.Discard, resp.Body, maxAnswerBytes)
	if resp.StatusCode < http.StatusOK || resp.StatusCode >= http.StatusMultipleChoices {
		return fmt.Errorf("it answered %d", resp.StatusCode)
	}
	return nil
}
