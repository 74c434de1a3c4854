package limiter_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/ratelimit"
)

// Two limiters get the same calls, and one has a shadow rule as well. Once its counts
// have run out, the rule goes live in both.
func TestAShadowRuleChangesNoAnswerThenOrLater(t *testing.T) {
	const maxKeys, calls = 12, 200
	for seed := range uint64(40) {
		// A bubble for each seed, or the fallbacks of earlier seeds would tick through every later hour.
		inBubble(t, func(t *testing.T, _ *ratelimit.Limiter, algorithm ratelimit.Algorithm) {
			dice := rand.New(rand.NewPCG(seed, 0))
			var limiters [2]*ratelimit.Limiter
			stores := [2]*mapStore{newMapStore(), newMapStore()}
			for i := range limiters {
				if limiters[i] = ratelimit.New(nil, ratelimit.Options{MaxLocalKeys: maxKeys}); seed%2 == 1 {
					limiters[i] = ratelimit.New(stores[i], ratelimit.Options{MaxLocalKeys: 1000})
				}
			}
			live := named("live", newRule(allAlgorithms[dice.IntN(4)], 3, time.Minute))
			trial := named("trial", newRule(algorithm, 1+dice.Int64N(2), time.Minute))
			trial.Shadow, trial.Ban, trial.OnStoreError = true, 24*time.Hour, ratelimit.OnStoreError(dice.IntN(3))
			for call := range 2 * calls {
				if call == calls {
					time.Sleep(time.Hour)
					enforced := *trial
					enforced.Shadow, trial = false, &enforced
				}
				if dice.IntN(30) == 0 {
					down := map[bool]error{true: errDown}[dice.IntN(2) == 0]
					stores[0].fail(down)
					stores[1].fail(down)
				}
				time.Sleep(time.Duration(dice.IntN(2000)) * time.Millisecond)
				checks := []ratelimit.Check{{Rule: live, Key: strconv.Itoa(dice.IntN(10)), Cost: 1}, {Rule: trial, Key: strconv.Itoa(dice.IntN(30)), Cost: 1}}
				without := checks
				if trial.Shadow {
					without = checks[:1]
				}
				if got, want := answer(limiters[0].Take(t.Context(), checks...)), answer(limiters[1].Take(t.Context(), without...)); got != want {
					t.Fatalf("seed %d, call %d: %s, and without the shadow %s", seed, call, got, want)
				}
			}
		}, allAlgorithms...)
	}
}

func answer(d *ratelimit.Decision, err error) string {
	if err != nil {
		return fmt.Sprint("unavailable: ", errors.Is(err, ratelimit.ErrUnavailable))
	}
	return fmt.Sprint(d.Allowed, d.RetryAfter, d.Waited, d.Results[0])
}

func TestAShadowRuleReportsABanAndStoresNone(t *testing.T) {
	redistest.Each(t, func(t *testing.T, client redis.UniversalClient) {
		lim := ratelimit.New(newRedisStore(t, client, redistest.Namespace(t)), ratelimit.Options{})
		for _, algorithm := range allAlgorithms[:3] {
			rule := func(count int64, shadow bool) ratelimit.Check {
				r := named(fmt.Sprint(algorithm), newRule(algorithm, count, time.Hour))
				r.Ban, r.Shadow = 24*time.Hour, shadow
				return one(r)
			}
			wantBan := func(check ratelimit.Check) {
				t.Helper()
				if r := take(t, lim, check.Rule.Shadow, check).Results[0]; r.Verdict != ratelimit.Banned || r.BannedFor < 23*time.Hour {
					t.Fatalf("%+v", r)
				}
			}
			take(t, lim, true, rule(1, true))
			wantBan(rule(1, true))
			take(t, lim, true, rule(2, false)) // there is room, and no ban

			// A live ban outlasts a time in shadow.
			wantBan(rule(2, false))
			wantBan(rule(9, true))
			wantBan(rule(9, false))
			expect.NoError(t, lim.Reset(t.Context(), rule(9, false).Rule, ""))
			if r := take(t, lim, true, rule(9, true)).Results[0]; r.Verdict != ratelimit.Allowed {
				t.Fatalf("after a reset: %+v", r)
			}
		}
	})
}
