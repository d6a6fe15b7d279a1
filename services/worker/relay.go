package worker

import (
	"context"
	"errors"
	"slices"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/airlock/airlock/pkg/api/fleetv1"
	"github.com/airlock/airlock/pkg/apierr"
	"github.com/airlock/airlock/pkg/mtls"
	"github.com/airlock/airlock/pkg/relay"
	"github.com/airlock/airlock/pkg/rpcmeta"
)

// relayBudget bounds the bytes that this process holds of the calls into its sandboxes.
var relayBudget = relay.NewBudget()

// guestErrors are those that an agent may give. With others, a hostile guest
// could pose as the platform.
var guestErrors = []apierr.Kind{
	apierr.Invalid, apierr.TooLarge, apierr.NoProcess, apierr.WrongState, apierr.KeyReused,
	apierr.OutOfRange, apierr.LimitReached, apierr.Internal,
	apierr.NoFile, apierr.FileExists, apierr.FileRefused, apierr.DiskFull, apierr.PortClosed,
}

func relayCallers() mtls.Callers {
	callers := mtls.Callers{}
	for _, service := range relay.InSandbox {
		callers[string(service.FullName())] = []mtls.Role{mtls.Gateway, mtls.Builder}
	}
	return callers
}

// relay passes a gateway's call to the sandbox's agent.
func (w *Worker) relay(ctx context.Context, call *relay.Call) error {
	generation, _ := strconv.ParseInt(rpcmeta.Get(ctx, rpcmeta.Generation), 10, 64)
	confirmed := rpcmeta.Get(ctx, rpcmeta.Confirmed) != ""
	admitted, err := w.Admit(ctx, Placement{call.SandboxID(), generation}, rpcmeta.Get(ctx, rpcmeta.Tenant), confirmed)
	if err != nil {
		return err
	}
	defer admitted.End()
	s, term := admitted.sandbox, admitted.Term
	if !s.ForBuild && mtls.RoleOf(mtls.Peer(ctx)) != mtls.Gateway {
		return apierr.Forbidden.New("sandbox %s is not a build's", s.ID)
	}
	release, err := call.Charge(relayBudget.Account(s.Tenant, s.ID))
	if err != nil {
		return err
	}
	defer release()
	if err := call.Accept(); err != nil {
		return err
	}
	onward, cancel := context.WithCancel(rpcmeta.Onward(ctx))
	defer cancel()
	silent := s.liveness.current()
	defer context.AfterFunc(silent, cancel)()
	defer context.AfterFunc(term, cancel)()
	err = call.Forward(onward, relay.Hop{Conn: s.vm.Agent(), CheckReply: checkReply, Amend: w.withRefusals(call, s.ID)})
	if err != nil && silent.Err() != nil {
		if stall := s.vm.Stall(); stall != nil {
			return apierr.SandboxSilent.New("sandbox %s is waiting for its disk or memory, and carries on when it can: %s", s.ID, stall.Why)
		}
		return apierr.SandboxSilent.New("sandbox %s has not answered for %s; its kernel may be hung, so delete it if this lasts", s.ID, silencePatience)
	}
	if err != nil && term.Err() != nil {
		return apierr.Interrupted.New("the worker of sandbox %s has lost contact with the scheduler, so it may be recovered elsewhere; try again", s.ID)
	}
	return w.explain(ctx, s, err)
}

// maxReplyFields is above the longest list that an agent sends.
const maxReplyFields = 2048

// checkReply protects those who will decode a reply. All our lists are at the
// top of their message, so counting the fields there bounds what that takes.
func checkReply(wire []byte) error {
	for fields := 0; len(wire) > 0; fields++ {
		_, _, n := protowire.ConsumeField(wire)
		if n < 0 || fields == maxReplyFields {
			return errors.New("its answer was malformed or too long")
		}
		wire = wire[n:]
	}
	return nil
}

// whyNotRunning needs Worker.mu.
func (s *sandbox) whyNotRunning() string {
	switch s.phase {
	case fleetv1.SandboxStatus_RUNNING, fleetv1.SandboxStatus_PAUSED:
		return ""
	case fleetv1.SandboxStatus_STARTING:
		return "it is being created"
	case fleetv1.SandboxStatus_QUARANTINED:
		return "it was paused because the record did not know it"
	}
	if s.failure != nil {
		return s.failure.Reason
	}
	return string(s.ending)
}

func (w *Worker) explain(ctx context.Context, s *sandbox, err error) error {
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	if kind, _ := apierr.KindOf(err); slices.Contains(guestErrors, kind) {
		// Made anew, so that nothing else of the guest's goes along.
		clean := kind.New("%s", apierr.Message(err))
		if !apierr.Refused(err) {
			return apierr.Partly(clean)
		}
		return clean
	}
	if status.Code(err) == codes.Unimplemented {
		return apierr.WrongState.New("sandbox %s carries on from a release that could not do this; "+
			"`airlock restart %[1]s` boots it with the present one", s.ID)
	}
	w.mu.Lock()
	why := s.whyNotRunning()
	rebooted := s.rebooted || s.pausedForRestart && s.ending == suspended
	w.mu.Unlock()
	if rebooted {
		return apierr.SandboxEnded.New("sandbox %s restarted during the call; its files are kept, and its commands are gone", s.ID)
	}
	if why == string(suspended) {
		return apierr.SandboxSuspended.New("sandbox %s was suspended during the call; its commands go on when it wakes, so attach again, or repeat the call with its idempotency key", s.ID)
	}
	if why != "" {
		return apierr.SandboxEnded.New("sandbox %s ended during the call: %s", s.ID, why)
	}
	if _, notSent := errors.AsType[*relay.NotSentError](err); notSent {
		return apierr.Unavailable.New("the agent of sandbox %s cannot be reached; try again, or delete the sandbox", s.ID)
	}
	return apierr.Interrupted.New("the call to the agent of sandbox %s broke off: %q", s.ID, apierr.Message(err))
}
