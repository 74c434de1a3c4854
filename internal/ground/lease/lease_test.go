package lease_test

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/internal/ground/lease"
)

const term = 3 * time.Second

// A record is what a Keeper did, and when.
type record struct {
	*lease.Keeper
	mu       sync.Mutex
	renewals []time.Duration
	losses   []time.Duration
	cause    error
}

// keep starts a Keeper whose renewals are answered by renew, which gets their number.
func keep(terms lease.Terms, renew func(ctx context.Context, n int) (bool, error)) *record {
	r, start := &record{}, time.Now()
	if terms.Sent.IsZero() {
		terms.Sent = start
	}
	terms.Duration = term
	terms.Renew = func(ctx context.Context) (bool, error) {
		r.mu.Lock()
		r.renewals = append(r.renewals, time.Since(start))
		n := len(r.renewals)
		r.mu.Unlock()
		return renew(ctx, n)
	}
	terms.Lost = func(cause error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.losses, r.cause = append(r.losses, time.Since(start)), cause
	}
	r.Keeper = lease.Keep(terms)
	return r
}

func (r *record) want(t *testing.T, what string, got *[]time.Duration, millis ...int) {
	t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.EqualFunc(*got, millis, func(d time.Duration, ms int) bool { return d == time.Duration(ms)*time.Millisecond }) {
		t.Errorf("%s at %v, want at %d ms", what, *got, millis)
	}
}

func succeed(context.Context, int) (bool, error) { return true, nil }

func hang(ctx context.Context, _ int) (bool, error) {
	<-ctx.Done()
	return false, ctx.Err()
}

func TestSlowRepliesDoNotShiftTheSchedule(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := keep(lease.Terms{}, func(context.Context, int) (bool, error) {
			time.Sleep(400 * time.Millisecond)
			return true, nil
		})
		time.Sleep(5500 * time.Millisecond)
		if err := r.Stop(); err != nil {
			t.Error(err)
		}
		r.want(t, "renewals", &r.renewals, 1000, 2000, 3000, 4000, 5000)
		r.want(t, "losses", &r.losses)
	})
}

func TestErrorsAreRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := keep(lease.Terms{}, func(_ context.Context, n int) (bool, error) {
			if n <= 2 {
				return false, errors.New("down")
			}
			return true, nil
		})
		time.Sleep(term)
		if err := r.Stop(); err != nil {
			t.Error(err)
		}
		r.want(t, "renewals", &r.renewals, 1000, 1150, 1300, 2300)
	})
}

func TestLossIsCountedFromTheSending(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := keep(lease.Terms{}, func(_ context.Context, n int) (bool, error) {
			if n == 1 {
				time.Sleep(1500 * time.Millisecond) // the reply is late, not the request
				return true, nil
			}
			return false, errors.New("down")
		})
		time.Sleep(time.Minute)
		r.want(t, "losses", &r.losses, 1000+2700)
		if err := r.Stop(); !errors.Is(err, lease.ErrExpired) || !strings.Contains(err.Error(), "down") {
			t.Errorf("Stop() = %v, want ErrExpired with the store's error", err)
		}
		r.want(t, "losses", &r.losses, 3700)
	})
}

func TestLossIsReportedWhileRenewHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := keep(lease.Terms{Sent: time.Now().Add(-500 * time.Millisecond)}, func(context.Context, int) (bool, error) {
			time.Sleep(10 * time.Second)
			return true, nil // too late to count
		})
		time.Sleep(time.Minute)
		r.want(t, "renewals", &r.renewals, 500)
		r.want(t, "losses", &r.losses, 2200)
	})
}

func TestLeaseThatIsGoneIsLostAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := keep(lease.Terms{}, func(context.Context, int) (bool, error) { return false, nil })
		time.Sleep(time.Minute)
		r.want(t, "renewals", &r.renewals, 1000)
		r.want(t, "losses", &r.losses, 1000)
		if !errors.Is(r.cause, lease.ErrGone) {
			t.Errorf("cause = %v", r.cause)
		}
	})
}

func TestShortFirstTerm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		renewed, stuck := keep(lease.Terms{First: time.Second}, succeed), keep(lease.Terms{First: time.Second}, hang)
		time.Sleep(2 * time.Second)
		if err := renewed.Stop(); err != nil {
			t.Error(err)
		}
		renewed.want(t, "renewals", &renewed.renewals, 50, 1050)
		stuck.want(t, "losses", &stuck.losses, 900)
	})
}

func TestStopWaitsOutARenewalAndNoneFollows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		returned := false
		r := keep(lease.Terms{}, func(ctx context.Context, _ int) (bool, error) {
			<-ctx.Done()
			time.Sleep(time.Millisecond)
			returned = true
			return false, nil // as after the holder's own release
		})
		time.Sleep(1500 * time.Millisecond)
		if err := r.Stop(); err != nil || !returned {
			t.Errorf("Stop() = %v; the renewal had returned: %v", err, returned)
		}
		time.Sleep(time.Minute)
		r.want(t, "renewals", &r.renewals, 1000)
		r.want(t, "losses", &r.losses)
	})
}

func TestStopNoticesALossBeforeTheTimerDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := keep(lease.Terms{Sent: time.Now().Add(-term)}, succeed)
		if err := r.Stop(); !errors.Is(err, lease.ErrExpired) {
			t.Errorf("Stop() = %v", err)
		}
		synctest.Wait()
		r.want(t, "renewals", &r.renewals)
		r.want(t, "losses", &r.losses, 0)
	})
}

func TestLostMayCallStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		keeper, stopped := make(chan *lease.Keeper, 1), make(chan error)
		keeper <- lease.Keep(lease.Terms{
			Sent: time.Now(), Duration: term,
			Renew: func(ctx context.Context) (bool, error) { return hang(ctx, 0) },
			Lost:  func(error) { stopped <- (<-keeper).Stop() },
		})
		if err := <-stopped; !errors.Is(err, lease.ErrExpired) {
			t.Errorf("Stop() = %v", err)
		}
	})
}

func TestIdleKeepersHaveNoGoroutines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		before := runtime.NumGoroutine()
		for range 100 {
			defer keep(lease.Terms{}, succeed).Stop() //nolint:errcheck // only the count matters
		}
		if extra := runtime.NumGoroutine() - before; extra > 10 {
			t.Errorf("100 keepers run %d goroutines", extra)
		}
	})
}
