package claims

import (
	"context"
	"fmt"
)

// Inspect returns the record for req's Name, Scope and Key, and changes nothing.
func (r *Runner) Inspect(ctx context.Context, req Request) (Record, error) {
	id, err := req.id()
	if err != nil {
		return Record{}, err
	}
	record, err := r.store.Get(ctx, id)
	if err != nil {
		return Record{}, Unavailable(err)
	}
	return record, nil
}

// Resolve stores a result for an abandoned call.
func (r *Runner) Resolve(ctx context.Context, req Request, result []byte) error {
	t, err := req.ticket()
	if err != nil {
		return err
	}
	if len(result) > r.opts.MaxResultSize {
		return fmt.Errorf("%w: the result has %d bytes, more than %d", ErrInvalid, len(result), r.opts.MaxResultSize)
	}
	record, err := r.Inspect(ctx, req)
	if err != nil {
		return err
	}
	if record.State != Abandoned {
		return fmt.Errorf("%w: it is %v", ErrNotAbandoned, record.State)
	}
	t.Fingerprint, t.FingerprintVersion = record.Fingerprint, record.FingerprintVersion
	applied, err := r.store.Finish(ctx, t, Ending{State: Completed, Attempt: record.Attempt, Result: result})
	if err != nil {
		return Unavailable(err)
	}
	if !applied {
		return fmt.Errorf("%w: another call has just taken it", ErrNotAbandoned)
	}
	return nil
}

// Delete frees the key, unless a call is running.
func (r *Runner) Delete(ctx context.Context, req Request) error {
	id, err := req.id()
	if err != nil {
		return err
	}
	free, err := r.store.Delete(ctx, id)
	if err != nil {
		return Unavailable(err)
	}
	if !free {
		return &InProgressError{RetryAfter: retryHint}
	}
	return nil
}
