package claims

import (
	"context"
	"fmt"
)

// Close refuses new calls, waits for running ones and for the backlog, and then cancels what is left.
func (r *Runner) Close() (err error) {
	r.closeOnce.Do(func() {
		grace, cancel := context.WithTimeout(context.Background(), r.opts.CloseTimeout)
		defer cancel()
		r.calls.Close()
		close(r.closing)
		r.calls.Wait(grace)

		r.revoked.Store(true)
		running := r.calls.Members()
		for _, c := range running {
			c.revoke()
		}
		if lost := r.backlog.close(grace); len(running)+lost > 0 {
			err = fmt.Errorf("idempotency: closed too early (calls running: %d, results not stored: %d)", len(running), lost)
		}
	})
	return err
}
