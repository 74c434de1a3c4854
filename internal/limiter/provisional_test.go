package limiter_test

import (
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/ratelimit"
)

// One call takes a rule's only unit, and then waits a second for another store. A second
// caller arrives meanwhile, and must get the answer that it would have got afterwards.
func TestAProvisionalChargeNeitherBansNorRefusesOthers(t *testing.T) {
	for name, c := range map[string]struct {
		ban, takes   time.Duration
		key, slowKey string
	}{
		"a ban":       {ban: time.Hour, key: "user", slowKey: "user", takes: sec},
		"another key": {key: "tenant", slowKey: "user", takes: 2 * sec}, // the slow store confirms too
		"no key":      {takes: 2 * sec},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, _ *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
				for _, firstIsAllowed := range []bool{false, true} {
					lim, store := ratelimit.New(nil, ratelimit.Options{}), &slowStore{mapStore: newMapStore()}
					shared := newRule(algorithm, 1, time.Minute)
					shared.Ban = c.ban
					check := ratelimit.Check{Rule: shared, Key: c.key, Cost: 1}
					slow := ratelimit.Check{Rule: named("slow", newRule(ratelimit.FixedWindow, 1, time.Hour)), Key: c.slowKey, Cost: 1}
					if slow.Rule.Store = store; !firstIsAllowed {
						take(t, lim, true, slow)
					}
					store.slow.Store(true)
					callers := &crowd{lim: lim}
					callers.call(t.Context(), check, slow)
					callers.call(t.Context(), check)
					if firstIsAllowed {
						callers.want(t, c.takes, -1)
						continue
					}
					callers.want(t, -1, sec)
					result, err := lim.Inspect(t.Context(), shared, c.key)
					expect.NoError(t, err)
					expect.Equal(t, "banned for", result.BannedFor, 0)
				}
			}, allAlgorithms...)
		})
	}
}

func TestAProvisionalCheckHoldsOthersForASecondUntilItIsConfirmed(t *testing.T) {
	inBubble(t, func(t *testing.T, lim *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
		rule := newRule(algorithm, 2, time.Hour)
		rule.Ban = time.Hour
		check := limiter.Check{Rule: rule, Cost: 1, Provisional: true}
		provisional := func(allowed bool) *ratelimit.Decision {
			d, err := inside(lim).Take(t.Context(), check)
			expect.NoError(t, err)
			expect.Equal(t, "allowed", d.Allowed, allowed)
			return d
		}
		cancelled, kept := provisional(true), provisional(true)
		expect.NoError(t, cancelled.Cancel(t.Context()))
		limiter.Confirm(t.Context(), cancelled)
		take(t, lim, true, one(rule))

		began := time.Now()
		expect.Equal(t, "behind a provisional charge", provisional(false).Results[0].Verdict, ratelimit.Limited)
		expect.Equal(t, "waited", time.Since(began), time.Second)
		limiter.Confirm(t.Context(), kept)
		expect.Equal(t, "behind a confirmed one", provisional(false).Results[0].Verdict, ratelimit.Banned)
	}, allAlgorithms[:3]...)
}
