package egress

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/airlock/airlock/pkg/api/airlockv1"
	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/daemon"
	"github.com/airlock/airlock/pkg/limits"
	"github.com/airlock/airlock/pkg/policy"
	"github.com/airlock/airlock/pkg/settings"
)

const (
	defaultApprovalWait = 5 * time.Minute
	// These bound what one sandbox can ask of people, and of the record.
	maxAsking     = 16
	asksPerSecond = 1
	asksBurst     = 100

	leftInterval     = 250 * time.Millisecond
	askRetry         = 500 * time.Millisecond
	withdrawDeadline = 30 * time.Second
)

func approvalWaitFromEnv() (time.Duration, error) {
	wait, err := settings.Duration("AIRLOCK_APPROVAL_WAIT", defaultApprovalWait)
	if err == nil && (wait < time.Second || wait > limits.ApprovalWait) {
		err = fmt.Errorf("AIRLOCK_APPROVAL_WAIT: want from 1s to %s", limits.ApprovalWait)
	}
	return wait, err
}

// question is a request, or a connection that is not HTTP, as the rules and an approver see it.
type question struct {
	target   policy.Target
	protocol string
	shown    policy.Request
	judge    func(*policy.Policy) policy.Verdict
	// left reports whether its client has given up. Nothing reads its connection meanwhile, and so nothing else notices.
	left func() bool
}

// decision is a verdict, and the approval that it rests on, if it does.
type decision struct {
	policy.Verdict
	approval string
}

// under is the policy that a decision must go on passing.
func (d decision) under(p *policy.Policy) *policy.Policy {
	if d.approval == "" {
		return p
	}
	return p.IfApproved()
}

// decide waits for an approval, if the sandbox asks and only a rule is lacking. Nothing is resolved or dialled meanwhile.
func (s *sandbox) decide(ctx context.Context, q question) decision {
	p := s.policy.Load()
	v := q.judge(p)
	if v.Allowed || !q.judge(p.IfApproved()).Allowed {
		return decision{Verdict: v}
	}
	if q.target.Name == "" {
		if err := s.dialer.Check(ctx, q.target, p); err != nil {
			return decision{Verdict: policy.Verdict{Reason: err.Error()}}
		}
	}
	defer s.asking.Add(-1)
	switch {
	case s.asking.Add(1) > maxAsking:
		return unapproved(v, fmt.Sprint("the sandbox has ", maxAsking, " requests waiting for approval"))
	case len(q.protocol+q.shown.Method+q.shown.Path) > limits.ApprovalBytes:
		return unapproved(v, "it is too long to be shown for approval")
	case !s.askRate.Allow():
		return unapproved(v, "the sandbox asks for approval too often")
	}
	return s.awaitApproval(ctx, q)
}

// unapproved adds to the rules' verdict why there is no approval either.
func unapproved(v policy.Verdict, why string) decision {
	v.Reason = why + ", and " + v.Reason
	return decision{Verdict: v}
}

func (s *sandbox) awaitApproval(ctx context.Context, q question) decision {
	ctx, cancel := context.WithTimeout(ctx, s.approvalWait)
	defer cancel()
	// New rules that allow it, or that no approval could get past, end the wait.
	defer s.track(func(p *policy.Policy) bool {
		return !q.judge(p).Allowed && q.judge(p.IfApproved()).Allowed
	}, cancel)()
	go func() {
		for daemon.Sleep(ctx, leftInterval) {
			if q.left() {
				cancel()
			}
		}
	}()
	id := "ask-" + strings.ToLower(rand.Text()[:16])
	state, err := s.ask(ctx, &airlockv1.Approval{
		Id:        id,
		SandboxId: s.id,
		Protocol:  q.protocol,
		Host:      q.target.Host(),
		Port:      int32(q.target.Port),
		Method:    q.shown.Method,
		Path:      q.shown.Path,
	})
	if state == airlockv1.Approval_PENDING {
		go s.withdraw(id)
	}
	p := s.policy.Load()
	v := q.judge(p)
	switch {
	case state == airlockv1.Approval_REJECTED:
		return decision{Verdict: policy.Verdict{Reason: "the request for approval was rejected"}}
	case v.Allowed || !q.judge(p.IfApproved()).Allowed:
		return decision{Verdict: v}
	case q.left():
		return unapproved(v, "its client left while it waited for approval")
	case state == airlockv1.Approval_APPROVED:
		return decision{policy.Verdict{Allowed: true, Reason: "approved as " + id}, id}
	case err != nil:
		return unapproved(v, apierr.Message(err))
	}
	return unapproved(v, "it was not approved in time")
}

// ask gives PENDING if ctx ends first. It waits through a restart of the scheduler.
func (s *sandbox) ask(ctx context.Context, approval *airlockv1.Approval) (airlockv1.Approval_State, error) {
	deadline, _ := ctx.Deadline()
	for ctx.Err() == nil {
		req := &fleetv1.AskRequest{Approval: approval, Generation: s.generation, WaitMillis: time.Until(deadline).Milliseconds()}
		resp, err := s.approvals.Ask(ctx, req, grpc.WaitForReady(true))
		switch {
		case apierr.Refused(err):
			return airlockv1.Approval_PENDING, err
		case err != nil:
			daemon.Sleep(ctx, askRetry)
		case resp.State != airlockv1.Approval_PENDING:
			return resp.State, nil
		}
	}
	return airlockv1.Approval_PENDING, nil
}

// withdraw may fail. The request is then listed until its time has run out.
func (s *sandbox) withdraw(id string) {
	ctx, cancel := context.WithTimeout(context.Background(), withdrawDeadline)
	defer cancel()
	_, _ = s.approvals.Withdraw(ctx, &fleetv1.WithdrawRequest{Id: id}, grpc.WaitForReady(true))
}
