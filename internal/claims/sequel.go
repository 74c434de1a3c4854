package claims

import (
	"context"

	"github.com/protoguard/protoguard/internal/redislink"
)

// A guard has its locks taken by the script that claims the key, and freed by the
// one that stores the result. Any store but a [RedisStore] leaves such a sequel out.

func (r *Runner) storeClaim(ctx context.Context, t Ticket, then *redislink.Sequel) (Record, bool, error) {
	if s, ok := r.store.(*RedisStore); ok {
		return s.claim(ctx, t, then)
	}
	return r.store.Claim(ctx, t)
}

func (r *Runner) storeFinish(ctx context.Context, t Ticket, end Ending, then *redislink.Sequel) (bool, error) {
	if s, ok := r.store.(*RedisStore); ok {
		return s.finish(ctx, t, end, then)
	}
	return r.store.Finish(ctx, t, end)
}

// undo returns the sequel that frees whatever then may have taken. It travels with the release
// of a failed claim, or a retry could find the key free and its locks still held.
func undo(then *redislink.Sequel) *redislink.Sequel {
	if then == nil || then.Undo == nil {
		return nil
	}
	return then.Undo()
}
