package ratelimittest

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/testing/conformance"
	"github.com/protoguard/protoguard/ratelimit"
)

var cases = []struct {
	name  string
	run   func(*suite)
	leaky bool // it also holds for an algorithm that admits one call at a time
}{
	{"parallel calls never exceed the limit", parallelCalls, true},
	{"parallel failures run exactly to the limit", parallelFailures, false},
	{"parallel successes all run", parallelSuccesses, true},
	{"keys, names and scopes count apart", apart, true},
	{"a refusal by one rule charges no other", allOrNothing, false},
	{"a refusal by one limit charges no other", severalLimits, false},
	{"a refused cost leaves no debt", refusedCost, false},
	{"the final cost replaces the reserved one", finalCost, false},
	{"a changed limit keeps what was used", changedLimit, false},
	{"sleeping for the hint is enough", hint, true},
	{"a cancelled waiter gives its place back", cancelledWaiter, true},
	{"a ban is not lengthened, and Reset lifts it", ban, true},
	{"a shadow rule counts and never refuses", shadow, false},
}

// inParallel checks how many of 100 calls on two replicas are allowed.
func (s *suite) inParallel(want int64, c ratelimit.Check, settle ...int64) {
	s.Helper()
	var allowed atomic.Int64
	conformance.AtOnce(100, func(i int) {
		d, err := [...]*ratelimit.Limiter{s.limiter, s.other}[i%2].Take(s.Context(), c)
		if err == nil && d.Allowed {
			allowed.Add(1)
			err = d.Settle(s.Context(), settle...)
		}
		if err != nil {
			s.Error(err)
		}
	})
	if got := allowed.Load(); got != want {
		s.Errorf("%d calls were allowed, want %d", got, want)
	}
}

func parallelCalls(s *suite) {
	want := int64(7)
	if s.algorithm == ratelimit.LeakyBucket {
		want = 1
	}
	s.inParallel(want, check(s.rule("r", 7, long), 1))
}

func parallelFailures(s *suite) {
	s.inParallel(5, reservation(s.rule("r", 5, long), 1), 1)
}

func parallelSuccesses(s *suite) {
	rule := s.rule("r", 5, long)
	rule.Wait, rule.Ban = time.Minute, time.Hour
	s.inParallel(100, reservation(rule, 1), 0)
	if usage := s.inspect(rule).Limits[0]; usage.Reset != 0 {
		s.Errorf("something still counts: %+v", usage)
	}
}

func apart(s *suite) {
	for _, allowed := range []bool{true, false} {
		for _, parts := range [][3]string{{"", "a", "bc"}, {"", "ab", "c"}, {"a", "b", "c"}, {"", "a", ""}, {"", "a:b", "{c}\x00\xff"}} {
			rule := s.rule(parts[1], 1, long)
			rule.Scope += parts[0]
			s.take(allowed, ratelimit.Check{Rule: rule, Key: parts[2], Cost: 1})
		}
	}
}

func allOrNothing(s *suite) {
	wide, narrow, reserved := s.rule("wide", 10, long), s.rule("narrow", 1, long), s.rule("reserved", 10, long)
	s.take(true, check(wide, 1), check(narrow, 1), reservation(reserved, 2))
	for range 3 {
		d := s.take(false, check(wide, 1), check(narrow, 1), reservation(reserved, 2))
		s.verdict(d.Results[0], ratelimit.Allowed)
		s.verdict(d.Results[1], ratelimit.Limited)
		if left := d.Results[0].Limits[0].Remaining; left != 9 {
			s.Errorf("the refusal reports %d left of the other rule, want 9", left)
		}
	}
	s.remaining(wide, 9)
	s.remaining(reserved, 8)
}

func severalLimits(s *suite) {
	rule := s.rule("r", 10, long)
	rule.Limits = append(rule.Limits, ratelimit.Limit{Count: 2, Per: 2 * long})
	s.take(true, check(rule, 2))
	if usage := s.take(false, check(rule, 1)).Results[0].Limits; usage[0].Full || !usage[1].Full {
		s.Errorf("only the second limit should be full: %+v", usage)
	}
	s.remaining(rule, 8, 0)

	exempt := *rule
	exempt.Limits = []ratelimit.Limit{rule.Limits[0], {Count: 2, Per: 2 * long, Exempt: true}}
	s.take(true, check(&exempt, 3))
	s.remaining(rule, 5, 0)
}

func refusedCost(s *suite) {
	rule := s.rule("r", 10, long)
	s.take(true, check(rule, 4))
	s.take(false, check(rule, 7))
	d := s.take(false, check(rule, 11))
	if s.verdict(d.Results[0], ratelimit.TooCostly); d.RetryAfter != 0 {
		s.Errorf("a cost that never fits got the hint %v", d.RetryAfter)
	}
	s.take(true, check(rule, 6))
}

func finalCost(s *suite) {
	rule := s.rule("r", 100, long)
	s.Must(s.take(true, reservation(rule, 50)).Settle(s.Context(), 10))
	s.remaining(rule, 90)
	s.Must(s.take(true, reservation(rule, 20)).Cancel(s.Context()))
	s.remaining(rule, 90)
	s.Must(s.take(true, reservation(rule, 20)).Settle(s.Context(), 150))
	s.remaining(s.rule("r", 200, long), 40)
	s.take(false, check(rule, 0))
}

func changedLimit(s *suite) {
	s.take(true, check(s.rule("r", 5, 100*time.Hour), 5))
	s.take(false, check(s.rule("r", 5, 100*time.Hour), 1))
	s.take(true, check(s.rule("r", 8, 100*time.Hour), 2))
	s.take(false, check(s.rule("r", 6, 100*time.Hour), 1))
	s.take(false, check(s.rule("r", 8, 200*time.Hour), 2))
	for algorithm := range ratelimit.LeakyBucket {
		rule := s.rule("r", 8, long)
		rule.Algorithm = algorithm
		s.remaining(rule, 1)
	}
}

func hint(s *suite) {
	rule := s.rule("r", 2, 41*time.Millisecond)
	for refusals := 0; refusals < 2; {
		d, err := s.limiter.Take(s.Context(), check(rule, 2))
		if s.Must(err); !d.Allowed {
			refusals++
			time.Sleep(d.RetryAfter)
			s.take(true, check(rule, 2))
		}
	}
}

func cancelledWaiter(s *suite) {
	rule := s.rule("r", 1, time.Hour)
	rule.Wait = 10 * time.Hour
	s.take(true, check(rule, 1))

	ctx, cancel := context.WithCancel(s.Context())
	defer cancel()
	left := make(chan error)
	go func() { left <- s.limiter.Wait(ctx, rule, "key", 1) }()
	s.Await("the waiter to take a place", func() bool { return s.inspect(rule).RetryAfter > time.Hour })
	cancel()
	if err := <-left; !errors.Is(err, context.Canceled) {
		s.Fatalf("Wait returned %v, want the context's error", err)
	}
	// A shadow takes a place without waiting for it, and this one can reach only the first.
	next := *rule
	next.Wait, next.Shadow = 90*time.Minute, true
	s.Await("the place to be free", func() bool { return s.take(true, check(&next, 1)).Results[0].Verdict == ratelimit.Allowed })
	s.verdict(s.take(true, check(&next, 1)).Results[0], ratelimit.Limited)
}

func ban(s *suite) {
	rule := s.rule("r", 1, time.Hour)
	rule.Ban = 5 * time.Hour
	s.take(true, check(rule, 1))
	s.verdict(s.inspect(rule), ratelimit.Limited)
	first := s.take(false, check(rule, 1))
	if s.verdict(first.Results[0], ratelimit.Banned); first.RetryAfter != rule.Ban {
		s.Errorf("the ban ends in %v, want %v", first.RetryAfter, rule.Ban)
	}

	time.Sleep(5 * time.Millisecond)
	raised := s.rule("r", 1000, time.Hour)
	raised.Ban = rule.Ban
	later := s.take(false, check(raised, 1))
	if s.verdict(later.Results[0], ratelimit.Banned); later.RetryAfter >= first.RetryAfter {
		s.Errorf("the ban now ends in %v, no sooner than before", later.RetryAfter)
	}
	s.Must(s.limiter.Reset(s.Context(), rule, "key"))
	s.take(true, check(rule, 1))
}

func shadow(s *suite) {
	watched, enforced := s.rule("watched", 2, long), s.rule("enforced", 3, long)
	watched.Shadow = true
	for _, want := range []ratelimit.Verdict{ratelimit.Allowed, ratelimit.Allowed, ratelimit.Limited} {
		s.verdict(s.take(true, check(watched, 1), check(enforced, 1)).Results[0], want)
	}
	s.remaining(enforced, 0)
	s.verdict(s.take(true, check(watched, 3)).Results[0], ratelimit.TooCostly)
}
