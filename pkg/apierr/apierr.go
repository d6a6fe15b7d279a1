// Package apierr is the one vocabulary of errors. Each is a gRPC status whose
// ErrorInfo gives a reason for programs, and says whether the call was refused
// with no effect or its outcome is unknown.
package apierr

import (
	"fmt"
	"net/http"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
)

const (
	domain         = "airlock"
	outcomeRefused = "refused"
	outcomeUnknown = "unknown"
)

// Kind is a class of errors.
type Kind struct {
	// Reason names the kind in ErrorInfo.
	Reason string
	Code   codes.Code
	// HTTP is its status over HTTP.
	HTTP    int
	outcome string
}

var kinds = map[string]Kind{}

func kind(reason string, code codes.Code, httpStatus int, outcome string) Kind {
	kinds[reason] = Kind{reason, code, httpStatus, outcome}
	return kinds[reason]
}

// The kinds. Their reasons are part of the API.
var (
	Invalid          = kind("INVALID_ARGUMENT", codes.InvalidArgument, http.StatusBadRequest, outcomeRefused)
	TooLarge         = kind("TOO_LARGE", codes.InvalidArgument, http.StatusRequestEntityTooLarge, outcomeRefused)
	Unauthenticated  = kind("UNAUTHENTICATED", codes.Unauthenticated, http.StatusUnauthorized, outcomeRefused)
	Forbidden        = kind("FORBIDDEN", codes.PermissionDenied, http.StatusForbidden, outcomeRefused)
	NoRoute          = kind("ROUTE_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	WrongMethod      = kind("METHOD_NOT_ALLOWED", codes.Unimplemented, http.StatusMethodNotAllowed, outcomeRefused)
	NoSandbox        = kind("SANDBOX_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NameTaken        = kind("SANDBOX_EXISTS", codes.AlreadyExists, http.StatusConflict, outcomeRefused)
	NoTemplate       = kind("TEMPLATE_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NoBuild          = kind("BUILD_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NoUpload         = kind("UPLOAD_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NoSecret         = kind("SECRET_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NoRule           = kind("RULE_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NoProfile        = kind("PROFILE_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	ProfileInUse     = kind("PROFILE_IN_USE", codes.FailedPrecondition, http.StatusConflict, outcomeRefused)
	NoApproval       = kind("APPROVAL_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NoWebhook        = kind("WEBHOOK_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NoSnapshot       = kind("SNAPSHOT_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	SecretExists     = kind("SECRET_EXISTS", codes.AlreadyExists, http.StatusConflict, outcomeRefused)
	SnapshotExists   = kind("SNAPSHOT_EXISTS", codes.AlreadyExists, http.StatusConflict, outcomeRefused)
	NoVolume         = kind("VOLUME_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	VolumeExists     = kind("VOLUME_EXISTS", codes.AlreadyExists, http.StatusConflict, outcomeRefused)
	VolumeInUse      = kind("VOLUME_IN_USE", codes.FailedPrecondition, http.StatusConflict, outcomeRefused)
	NoTenant         = kind("TENANT_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	TenantExists     = kind("TENANT_EXISTS", codes.AlreadyExists, http.StatusConflict, outcomeRefused)
	NoKey            = kind("KEY_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NoWorker         = kind("WORKER_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	Damaged          = kind("SNAPSHOT_DAMAGED", codes.DataLoss, http.StatusInternalServerError, outcomeRefused)
	Incompatible     = kind("SNAPSHOT_INCOMPATIBLE", codes.FailedPrecondition, http.StatusConflict, outcomeRefused)
	StoreFailed      = kind("STORE_FAILED", codes.Aborted, http.StatusBadGateway, outcomeRefused)
	NoProcess        = kind("PROCESS_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	NoFile           = kind("FILE_NOT_FOUND", codes.NotFound, http.StatusNotFound, outcomeRefused)
	FileExists       = kind("FILE_EXISTS", codes.AlreadyExists, http.StatusConflict, outcomeRefused)
	FileRefused      = kind("FILE_REFUSED", codes.FailedPrecondition, http.StatusConflict, outcomeRefused)
	PortClosed       = kind("PORT_CLOSED", codes.FailedPrecondition, http.StatusBadGateway, outcomeRefused)
	DiskFull         = kind("DISK_FULL", codes.ResourceExhausted, http.StatusInsufficientStorage, outcomeRefused)
	NotRunning       = kind("SANDBOX_NOT_RUNNING", codes.FailedPrecondition, http.StatusConflict, outcomeRefused)
	WrongState       = kind("WRONG_STATE", codes.FailedPrecondition, http.StatusConflict, outcomeRefused)
	KeyReused        = kind("IDEMPOTENCY_KEY_REUSED", codes.AlreadyExists, http.StatusConflict, outcomeRefused)
	OutOfRange       = kind("OUT_OF_RANGE", codes.OutOfRange, http.StatusRequestedRangeNotSatisfiable, outcomeRefused)
	NoCapacity       = kind("NO_CAPACITY", codes.ResourceExhausted, http.StatusTooManyRequests, outcomeRefused)
	LimitReached     = kind("LIMIT_REACHED", codes.ResourceExhausted, http.StatusTooManyRequests, outcomeRefused)
	RateLimited      = kind("RATE_LIMITED", codes.ResourceExhausted, http.StatusTooManyRequests, outcomeRefused)
	OverQuota        = kind("QUOTA_EXCEEDED", codes.ResourceExhausted, http.StatusForbidden, outcomeRefused)
	StartFailed      = kind("START_FAILED", codes.Internal, http.StatusInternalServerError, outcomeRefused)
	Unavailable      = kind("UNAVAILABLE", codes.Unavailable, http.StatusServiceUnavailable, outcomeRefused)
	Interrupted      = kind("INTERRUPTED", codes.Unavailable, http.StatusServiceUnavailable, outcomeUnknown)
	SandboxEnded     = kind("SANDBOX_ENDED", codes.Aborted, http.StatusConflict, outcomeUnknown)
	SandboxSuspended = kind("SANDBOX_SUSPENDED", codes.Aborted, http.StatusConflict, outcomeUnknown)
	SandboxSilent    = kind("SANDBOX_NOT_ANSWERING", codes.Aborted, http.StatusGatewayTimeout, outcomeUnknown)
	DeadlineExceeded = kind("DEADLINE_EXCEEDED", codes.DeadlineExceeded, http.StatusGatewayTimeout, outcomeUnknown)
	Internal         = kind("INTERNAL", codes.Internal, http.StatusInternalServerError, outcomeUnknown)

	// StaleRoute tells a gateway that a worker does not hold the placement that
	// it asked for. Callers never see it.
	StaleRoute = kind("STALE_ROUTE", codes.Unavailable, http.StatusServiceUnavailable, outcomeRefused)
	// Unconfirmed tells a gateway that a worker cannot be sure of that. Nor do they see this.
	Unconfirmed = kind("UNCONFIRMED", codes.Unavailable, http.StatusServiceUnavailable, outcomeRefused)
	// Asleep tells a gateway to have a sandbox woken first. Callers never see it either.
	Asleep = kind("ASLEEP", codes.Unavailable, http.StatusServiceUnavailable, outcomeRefused)
)

// maxMessageBytes keeps quoted input from overflowing a call's trailers.
const maxMessageBytes = 4 << 10

// New makes an error of this kind. Callers see the message, so it should say
// what was wrong and what to do.
func (k Kind) New(format string, args ...any) error {
	message := fmt.Sprintf(format, args...)
	if len(message) > maxMessageBytes {
		message = message[:maxMessageBytes/2] + " [...] " + message[len(message)-maxMessageBytes/4:]
	}
	s := status.New(k.Code, strings.ToValidUTF8(message, "\uFFFD"))
	detailed, err := s.WithDetails(&errdetails.ErrorInfo{Domain: domain, Reason: k.Reason, Metadata: map[string]string{"outcome": k.outcome}})
	if err == nil && (k.Reason == NoCapacity.Reason || k.Reason == RateLimited.Reason) {
		detailed, err = detailed.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Second)})
	}
	if err != nil {
		return s.Err()
	}
	return detailed.Err()
}

// Has reports whether err is of this kind.
func (k Kind) Has(err error) bool {
	got, ok := KindOf(err)
	return ok && got == k
}

// KindOf returns the kind of an error that New made, here or across a call.
func KindOf(err error) (Kind, bool) {
	k, known := kinds[infoOf(err).GetReason()]
	return k, known
}

func infoOf(err error) *errdetails.ErrorInfo {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == domain {
			return info
		}
	}
	return nil
}

// Refused reports whether err says that the call had no effect.
func Refused(err error) bool { return infoOf(err).GetMetadata()["outcome"] == outcomeRefused }

// Partly returns err with its outcome unknown, for a call that failed midway.
func Partly(err error) error {
	k, known := KindOf(err)
	if !known {
		return err
	}
	k.outcome = outcomeUnknown
	return k.New("%s", Message(err))
}

// Message is an error's text, without gRPC's preamble.
func Message(err error) string { return status.Convert(err).Message() }
