package limits

import "time"

const (
	// ApprovalBytes bounds a request's protocol, methods and path together, since an approver must see all of them.
	ApprovalBytes = 2048
	// ApprovalWait is the longest that an operator can have requests wait for approval.
	ApprovalWait = time.Hour
)
