package policy

// IfApproved is the policy for a request that someone has approved: only deny rules and
// the cap can object. For a sandbox that does not ask, it is p itself.
func (p *Policy) IfApproved() *Policy {
	if !p.ask {
		return p
	}
	return p.approving()
}

func (p *Policy) approving() *Policy {
	approved := *p
	approved.approved = true
	return &approved
}

// RuleFor is the allow rule that approves a target for good.
func RuleFor(t Target) string {
	// Without a port, the rule for an address would cover them all.
	if t.Name == "" {
		return t.String()
	}
	return remedyFor(t)
}
