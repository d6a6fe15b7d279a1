package budget

import "time"

// IfStalled takes n bytes from an account once a wait has lasted for delay, and calls refuse if there is no
// room. It is for a buffer that fills only while its reader is stuck. Call end, once,
// when the wait is over.
func IfStalled(delay time.Duration, account func() Account, n int64, refuse func()) (end func()) {
	over := make(chan struct{})
	timer := time.AfterFunc(delay, func() {
		a := account()
		if a.Take(n) != nil {
			refuse()
			return
		}
		<-over
		a.Release(n)
	})
	return func() {
		timer.Stop()
		close(over)
	}
}
