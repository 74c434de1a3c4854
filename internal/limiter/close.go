package limiter

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// Close gives up on a store that has taken nothing for closePatience. That is long enough to
	// notice that Redis has just come back: after many failures, go-redis dials only once a second.
	closePatience, closePause = 2500 * time.Millisecond, 20 * time.Millisecond
	// backgroundTimeout ends work that no call waits for, where a user's store hangs.
	backgroundTimeout = 10 * time.Second
)

// arrears is what a Limiter's stores have yet to be told.
type arrears struct {
	units       int64 // admitted by the fallback, or spent by meters
	settlements int
	doubts      int64
}

// Close gives the stores what they lack. Its error says how much they did not get.
func (l *Limiter) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), backgroundTimeout)
	defer cancel()
	err := l.prefetcher.close(ctx)

	l.fallback.ending.Store(true)
	defer l.fallback.ending.Store(false)
	left, since := arrears{units: -1}, time.Now()
	for ctx.Err() == nil {
		l.pools.reportAll(ctx, true)
		l.resend()
		_ = l.fallback.repayAll(ctx) // what is left is counted below
		unsent, _ := l.outbox.count()
		now := arrears{l.pools.unreported() + l.fallback.owed(), unsent, l.outbox.doubts.Load()}
		if now != left {
			left, since = now, time.Now()
		}
		if left == (arrears{}) || time.Since(since) >= closePatience {
			break
		}
		time.Sleep(closePause)
	}
	if l.balances != nil {
		l.restoreDue(ctx) // a key that this misses is restored by its next call
	}
	if left.units += l.pools.lostUnits(); left.units > 0 {
		err = errors.Join(err, fmt.Errorf("%w: it lacks %d units that calls have used", ErrUnavailable, left.units))
	}
	if _, lost := l.outbox.count(); lost+left.settlements > 0 {
		err = errors.Join(err, fmt.Errorf("%w: it lacks %d settlements, whose reservations may stay charged", ErrUnavailable, lost+left.settlements))
	}
	if left.doubts > 0 {
		err = errors.Join(err, fmt.Errorf("%w: it has not said whether it applied %d charges or settlements", ErrUnavailable, left.doubts))
	}
	return err
}
