package limiter_test

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/ratelimit"
)

func newRule(algorithm ratelimit.Algorithm, count int64, per time.Duration) *ratelimit.Rule {
	return &ratelimit.Rule{Name: "rule", Algorithm: algorithm, Limits: []ratelimit.Limit{{Count: count, Per: per}}}
}

func named(name string, rule *ratelimit.Rule) *ratelimit.Rule {
	rule.Name = name
	return rule
}

func one(rule *ratelimit.Rule) ratelimit.Check { return ratelimit.Check{Rule: rule, Cost: 1} }

func reserve(rule *ratelimit.Rule, cost int64) ratelimit.Check {
	return ratelimit.Check{Rule: rule, Cost: cost, Reserve: true}
}

func take(t testing.TB, lim *ratelimit.Limiter, want bool, checks ...ratelimit.Check) *ratelimit.Decision {
	t.Helper()
	d, err := lim.Take(t.Context(), checks...)
	if err != nil {
		t.Fatal(err)
	}
	if d.Allowed != want {
		t.Fatalf("allowed = %v, want %v: %+v", d.Allowed, want, d.Results)
	}
	return d
}

func wantRemaining(t testing.TB, lim *ratelimit.Limiter, rule *ratelimit.Rule, want int64) {
	t.Helper()
	result, err := lim.Inspect(t.Context(), rule, "")
	if expect.NoError(t, err); result.Limits[0].Remaining != want {
		t.Fatalf("rule %s has %d left, want %d", rule.Name, result.Limits[0].Remaining, want)
	}
}

// inBubble runs f on a fake clock, once for each algorithm given.
func inBubble(t *testing.T, f func(*testing.T, *ratelimit.Limiter, ratelimit.Algorithm), algorithms ...ratelimit.Algorithm) {
	t.Helper()
	for _, algorithm := range algorithms {
		t.Run([]string{"fixed", "sliding", "token", "leaky"}[algorithm], func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { f(t, ratelimit.New(nil, ratelimit.Options{}), algorithm) })
		})
	}
}

var allAlgorithms = []ratelimit.Algorithm{ratelimit.FixedWindow, ratelimit.SlidingWindow, ratelimit.TokenBucket, ratelimit.LeakyBucket}

func TestHintIsExactFromMonthlyToGigahertz(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		for _, l := range []ratelimit.Limit{{Count: 1, Per: 720 * time.Hour}, {Count: 1e9, Per: time.Second}, {Count: 999_999_999_999, Per: 719 * time.Hour}} {
			all := ratelimit.Check{Rule: newRule(algorithm, l.Count, l.Per), Key: l.Per.String(), Cost: l.Count}
			take(t, lim, true, all)
			if d := take(t, lim, false, all); d.RetryAfter != l.Per {
				t.Fatalf("%+v: the hint is %v", l, d.RetryAfter)
			}
			time.Sleep(l.Per - time.Microsecond)
			take(t, lim, false, all)
			time.Sleep(time.Microsecond)
			take(t, lim, true, all)
		}
	}, allAlgorithms...)
}

func TestHintCoversEveryRuleButShadows(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		shadow := named("shadow", newRule(algorithm, 1, 24*time.Hour))
		shadow.Shadow = true
		checks := []ratelimit.Check{one(named("long", newRule(algorithm, 1, time.Hour))), one(newRule(algorithm, 1, time.Minute)), one(shadow)}
		take(t, lim, true, checks...)
		if d := take(t, lim, false, checks...); d.RetryAfter != time.Hour {
			t.Fatalf("the hint is %v", d.RetryAfter)
		}
	}, allAlgorithms...)
}

func TestRefundNeverLandsInALaterWindow(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := newRule(algorithm, 10, time.Minute)
		rule.Wait = ratelimit.NoWait
		early := take(t, lim, true, reserve(rule, 10))
		time.Sleep(time.Minute)
		take(t, lim, true, reserve(rule, 10))
		expect.NoError(t, early.Settle(t.Context(), 0))
		take(t, lim, false, one(rule))
	}, allAlgorithms...)
}

func TestRefundNeverLandsAfterAReset(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := newRule(algorithm, 10, time.Hour)
		early := take(t, lim, true, reserve(rule, 10))
		time.Sleep(time.Millisecond)
		expect.NoError(t, lim.Reset(t.Context(), rule, ""))
		take(t, lim, true, reserve(rule, 10))
		expect.NoError(t, early.Settle(t.Context(), 0))
		wantRemaining(t, lim, rule, 0)
	}, allAlgorithms...)
}

func TestBucketRefillsAtTheOldRateUntilTheTierChanges(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		free, pro := newRule(algorithm, 60, time.Minute), newRule(algorithm, 6000, time.Minute)
		take(t, lim, true, ratelimit.Check{Rule: free, Cost: 60})
		time.Sleep(10 * time.Second)
		take(t, lim, true, one(pro))
		wantRemaining(t, lim, pro, 6000-50-1)
		time.Sleep(100 * time.Millisecond)
		wantRemaining(t, lim, pro, 6000-41)
	}, ratelimit.TokenBucket)
}

func TestTwoVersionsOfARuleShareWhatIsUsed(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		old, next := newRule(algorithm, 100, time.Minute), newRule(algorithm, 3, 24*time.Hour)
		next.Limits = append(next.Limits, old.Limits[0])
		take(t, lim, true, one(old))
		for range 3 {
			take(t, lim, true, one(next))
			time.Sleep(2 * time.Minute)
			take(t, lim, true, one(old)) // knows nothing of the daily limit, and must not lose it
		}
		take(t, lim, false, one(next))
		wantRemaining(t, lim, old, 99)
	}, allAlgorithms[:3]...)
}

func TestBanHintOutlastsAFullWindow(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := newRule(algorithm, 1, time.Hour)
		rule.Ban = time.Minute
		take(t, lim, true, one(rule))
		time.Sleep(take(t, lim, false, one(rule)).RetryAfter)
		take(t, lim, true, one(rule))
	}, allAlgorithms...)
}

func TestClockSetBackReturnsNoRoomAndRefusesNobody(t *testing.T) {
	for _, algorithm := range allAlgorithms[:3] {
		now := time.Now().Truncate(time.Second)
		lim := ratelimit.New(nil, ratelimit.Options{Now: func() time.Time { return now }})
		rule := newRule(algorithm, 2, time.Minute)
		take(t, lim, true, one(rule))
		now = now.Add(-time.Hour)
		take(t, lim, true, one(rule))
		d := take(t, lim, false, one(rule))
		now = now.Add(d.RetryAfter - time.Microsecond)
		take(t, lim, false, one(rule))
		now = now.Add(time.Microsecond)
		take(t, lim, true, one(rule))
	}
}

func TestRulesInDifferentStoresAreAllOrNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		here, there := newRule(algorithm, 5, time.Hour), named("there", newRule(algorithm, 1, time.Hour))
		there.Store = newMapStore()
		take(t, lim, true, one(here), one(there))
		take(t, lim, false, one(here), one(there))
		wantRemaining(t, lim, here, 4)
	}, allAlgorithms[:3]...)
}

func TestOnStoreError(t *testing.T) {
	store, down := newMapStore(), errors.New("down")
	lim := ratelimit.New(store, ratelimit.Options{})
	rule := newRule(ratelimit.FixedWindow, 4, time.Hour)
	rule.Wait = ratelimit.NoWait
	inStore := take(t, lim, true, reserve(rule, 2))
	if take(t, lim, false, reserve(rule, 3)).Results[0].Degraded {
		t.Fatal("a real refusal went to the fallback")
	}

	store.broken = down
	local := take(t, lim, true, reserve(rule, 2))
	if !local.Results[0].Degraded || !take(t, lim, false, one(rule)).Results[0].Degraded {
		t.Fatal("local decisions are not marked")
	}
	for policy, wantErr := range map[ratelimit.OnStoreError]bool{ratelimit.OnStoreErrorAllow: false, ratelimit.OnStoreErrorRefuse: true} {
		other := *rule
		other.OnStoreError = policy
		d, err := lim.Allow(t.Context(), &other, "")
		if wantErr != (errors.Is(err, ratelimit.ErrUnavailable) && errors.Is(err, down)) || !wantErr && !d.Allowed {
			t.Fatalf("policy %d: %+v, %v", policy, d, err)
		}
		other.Shadow = true
		take(t, lim, true, one(&other))
	}

	store.broken = nil
	expect.NoError(t, local.Settle(t.Context(), 0))
	wantRemaining(t, lim, rule, 2) // the local refund stayed local
	expect.NoError(t, inStore.Settle(t.Context(), 0))
	wantRemaining(t, lim, rule, 4)
	store.broken = down
	take(t, lim, true, reserve(rule, 4))
}

func TestBadInputNamesItsCause(t *testing.T) {
	lim := ratelimit.New(nil, ratelimit.Options{})
	good := func() *ratelimit.Rule { return newRule(ratelimit.FixedWindow, 5, time.Second) }
	for want, spoil := range map[string]func(*ratelimit.Check){
		"rule: nil":        func(c *ratelimit.Check) { c.Rule = nil },
		"Name is empty":    func(c *ratelimit.Check) { c.Rule.Name = "" },
		"-1 is negative":   func(c *ratelimit.Check) { c.Cost = -1 },
		"0 Limits":         func(c *ratelimit.Check) { c.Rule.Limits = nil },
		"Per is 60ns":      func(c *ratelimit.Check) { c.Rule.Limits[0].Per = 60 },
		"Count is -5":      func(c *ratelimit.Check) { c.Rule.Limits[0].Count = -5 },
		"only a Token":     func(c *ratelimit.Check) { c.Rule.Limits[0].Burst = 5 },
		"both per 1s":      func(c *ratelimit.Check) { c.Rule.Limits = append(c.Rule.Limits, c.Rule.Limits[0]) },
		"Ban is 5ns":       func(c *ratelimit.Check) { c.Rule.Ban = 5 },
		"Wait is 48h":      func(c *ratelimit.Check) { c.Rule.Wait = 48 * time.Hour },
		"Algorithm 9":      func(c *ratelimit.Check) { c.Rule.Algorithm = 9 },
		"is checked twice": func(*ratelimit.Check) {},
	} {
		c := one(good())
		spoil(&c)
		if _, err := lim.Take(t.Context(), c, c); !errors.Is(err, ratelimit.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error about %q", err, want)
		}
	}

	d := take(t, lim, true, reserve(good(), 3))
	for _, costs := range [][]int64{{}, {1, 2}, {-1}} {
		if err := d.Settle(t.Context(), costs...); !errors.Is(err, ratelimit.ErrInvalid) {
			t.Errorf("Settle(%v) returned %v", costs, err)
		}
	}
	expect.NoError(t, d.Settle(t.Context(), 2))
	if err := d.Cancel(t.Context()); !errors.Is(err, ratelimit.ErrInvalid) {
		t.Errorf("a second settlement returned %v", err)
	}
}
