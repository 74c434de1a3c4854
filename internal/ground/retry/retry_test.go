package retry_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestATaskEndsWhenItIsDoneOrOutOfTime(t *testing.T) {
	const maxPause = 100 * time.Millisecond
	for name, c := range map[string]struct {
		succeedsAfter, grace, ends time.Duration
		done                       bool
	}{
		"done":           {succeedsAfter: time.Second, grace: time.Hour, ends: time.Second, done: true},
		"out of time":    {succeedsAfter: time.Hour, grace: time.Hour, ends: time.Minute},
		"closed earlier": {succeedsAfter: time.Hour, grace: 5 * time.Second, ends: 5 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				pool, began, tries, done := retry.NewPool(), time.Now(), 0, !c.done
				pool.Go(1, retry.Task{
					For: time.Minute, MaxPause: maxPause,
					Try: func(context.Context) bool { tries++; return time.Since(began) >= c.succeedsAfter },
					End: func(_ context.Context, ok bool) { done = ok },
				})
				grace, cancel := context.WithTimeout(t.Context(), c.grace)
				defer cancel()
				pool.Close(grace)
				expect.Equal(t, "done", done, c.done)
				if took := time.Since(began); took < c.ends || took > c.ends+maxPause {
					t.Errorf("it ended after %v, want %v", took, c.ends)
				}
				if least := int(c.ends / maxPause); tries < least || tries > 2*least+6 {
					t.Errorf("%d tries in %v, with pauses of up to %v", tries, c.ends, maxPause)
				}
			})
		})
	}
}

func TestAFullOrClosedPoolRefuses(t *testing.T) {
	pool, release := retry.NewPool(), make(chan struct{})
	task := retry.Task{Try: func(context.Context) bool { <-release; return true }}
	expect.Equal(t, "the first of one", pool.Go(1, task), true)
	expect.Equal(t, "the second of one", pool.Go(1, task), false)
	expect.Equal(t, "the second of two", pool.Go(2, task), true)
	close(release)
	pool.Close(t.Context())
	expect.Equal(t, "after Close", pool.Go(2, task), false)
}
