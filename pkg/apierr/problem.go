package apierr

import "github.com/airlock/airlock/pkg/api/airlockv1"

// ToProblem puts an error into a message. One of no kind counts as Internal.
func ToProblem(err error) *airlockv1.Problem {
	if err == nil {
		return nil
	}
	k, known := KindOf(err)
	if !known {
		k, err = Internal, Internal.New("%v", err)
	}
	return &airlockv1.Problem{Reason: k.Reason, Message: Message(err), OutcomeUnknown: !Refused(err)}
}

// FromProblem undoes ToProblem.
func FromProblem(p *airlockv1.Problem) error {
	if p == nil {
		return nil
	}
	k, known := kinds[p.Reason]
	if !known {
		k = Internal
	}
	if p.OutcomeUnknown {
		k.outcome = outcomeUnknown
	}
	return k.New("%s", p.Message)
}
