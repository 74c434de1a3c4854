package locking

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/redislink"
)

const (
	// Past these bounds a claim is left to lapse.
	maxRetries   = 16384
	maxRetryTime = time.Minute

	maxRetryPause = 250 * time.Millisecond
)

// ReleaseTogether removes the claims of all the leases in one script, or else
// leaves them to each lease's Release. It calls carry once, which may send that
// script as the sequel of its own. Each lease still needs its Release.
func ReleaseTogether(leases []*Lease, carry func(*redislink.Sequel)) {
	l, claims := claimsInRedis(leases)
	if len(claims) == 0 || len(claims) > maxKeysTogether {
		carry(nil)
		return
	}
	sequel := l.redis.releasing(claims)
	sequel.Sending = func() {
		for _, h := range leases {
			h.stop()
		}
	}
	carry(sequel)
	if _, err := sequel.Result(); errors.Is(err, redislink.ErrNotSent) {
		sequel.RunAlone(context.Background())
	}

	found, err := sequel.Result()
	switch {
	case errors.Is(err, redislink.ErrCrossSlot):
		return
	case errors.Is(err, redislink.ErrScript): // one damaged key must not keep the others
		l.release(claims)
	case err != nil:
		l.releaseLater(claims...)
	}
	for _, h := range leases {
		n := min(len(h.claims), len(found))
		h.missing = slices.ContainsFunc(found[:n], func(field string) bool { return field != wasFound })
		h.claims, found = nil, found[n:]
	}
}

// claimsInRedis returns the leases' claims if they are all one Locker's, on Redis.
func claimsInRedis(leases []*Lease) (l *Locker, claims []Claim) {
	for _, h := range leases {
		if l = h.locker; l.redis == nil || l != leases[0].locker {
			return nil, nil
		}
		claims = append(claims, h.claims...)
	}
	return l, claims
}

// release removes the claims side by side, so that they share one store timeout,
// and on contexts that no caller can cancel. It reports whether the store was
// missing any of them.
func (l *Locker) release(claims []Claim) bool {
	if len(claims) <= 1 {
		return len(claims) == 1 && l.releaseOne(claims[0])
	}
	var all sync.WaitGroup
	var missing atomic.Bool
	for _, c := range claims {
		all.Go(func() {
			if l.releaseOne(c) {
				missing.Store(true)
			}
		})
	}
	all.Wait()
	return missing.Load()
}

func (l *Locker) releaseOne(c Claim) (missing bool) {
	found, err := l.store.Release(context.Background(), c)
	if err != nil {
		l.releaseLater(c)
	}
	return err == nil && !found
}

// releaseLater tries in the background, until a claim would have lapsed by itself.
func (l *Locker) releaseLater(claims ...Claim) {
	for _, c := range claims {
		l.retries.Go(maxRetries, retry.Task{
			For: min(c.Lease, maxRetryTime), MaxPause: maxRetryPause,
			Try: func(ctx context.Context) bool {
				_, err := l.store.Release(ctx, c)
				return err == nil
			},
		})
	}
}
