package watch

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/ratelimit"
)

// maxJudging bounds the calls that trials judge at once, and so what they add to Redis's queue.
const maxJudging = 1000

// TrialStores are what trials count in. They are apart from the live rules' stores.
type TrialStores struct {
	Overrides *override.Store // has the trials' tallies
	Redis     ratelimit.Store
	// Memory is for the rules that are kept in memory. A trial must not fill their own store.
	Memory ratelimit.Store
	Now    func() time.Time
}

// trials judges calls by candidate limits, in the background and with a limiter of its own.
//
// A shadow rule could not do this. It is decided with the call, so a slow Redis node would
// hold the call up. And it counts only the calls that the live limit admits, so it could
// not try a higher limit.
type trials struct {
	stores    TrialStores
	telemetry *telemetry.Reporter
	limiter   func() *limiter.Limiter
	slots     chan struct{}

	mu      sync.Mutex
	judging *drain.Group // since the last await
	tallies map[override.Run]override.Tally
}

func newTrials(stores TrialStores, reporter *telemetry.Reporter) *trials {
	return &trials{
		stores:    stores,
		telemetry: reporter,
		limiter:   sync.OnceValue(func() *limiter.Limiter { return limiter.New(stores.Redis, limiter.Options{Now: stores.Now}) }),
		slots:     make(chan struct{}, maxJudging),
		judging:   &drain.Group{},
		tallies:   map[override.Run]override.Tally{},
	}
}

// TrialList is where a trial counts the keys that it would have refused.
func TrialList(trial *override.Override) top.List {
	return top.List{Rule: trial.Rule, Name: trial.Run().String()}
}

// ruleFor returns the call's rule under the trial, or nil if that cannot be evaluated.
// The live rule has evaluated the same expressions, so no function of the user's runs.
func (t *trials) ruleFor(l *rate.Limit, trial *override.Override, input expr.Call) *ratelimit.Rule {
	rule := l.Under(trial)
	if l.Varies {
		var err error
		if rule, _, err = l.ForCall(input, *rule, trial); err != nil {
			return nil
		}
	}
	rule.Scope += " " + trial.Run().String()
	rule.Store, rule.Prefetch, rule.OnStoreError = nil, 0, ratelimit.OnStoreErrorRefuse
	if l.Store == policy.MemoryStore {
		rule.Store = t.stores.Memory
	}
	// A shadow takes its place in a queue without waiting for it. Other rules wait only
	// for reservations, which a trial settles at once.
	rule.Shadow, rule.Wait = l.Wait > 0, l.Wait
	return rule
}

// judge has the trial decide on a call that has cost units, and does not wait for that.
func (t *trials) judge(w *Watch, units int64) {
	select {
	case t.slots <- struct{}{}:
	default:
		t.count(w, telemetry.Skipped, "")
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.judging.Go(func() {
		defer func() { <-t.slots }()
		switch verdict, ok := t.decide(w, units); {
		case !ok:
			t.count(w, telemetry.Skipped, "")
		case verdict == ratelimit.Allowed:
			t.count(w, telemetry.Allowed, "")
		default:
			t.count(w, telemetry.Refused, rate.Reasons[verdict])
		}
	})
}

func (t *trials) decide(w *Watch, units int64) (_ ratelimit.Verdict, ok bool) {
	ctx, check := context.Background(), limiter.Check{Rule: w.candidate, Key: w.key, Cost: w.cost, Reserve: w.reserved}
	d, err := t.limiter().Take(ctx, check) // which refuses a nil rule
	if err != nil || d.Results[0].Degraded {
		return 0, false
	}
	verdict := d.Results[0].Verdict
	if verdict == ratelimit.Allowed && w.limit.Metered { // the call would have stopped where the room ended
		for i, usage := range d.Results[0].Limits {
			if room := usage.Remaining + check.Cost; units > room && !check.Rule.Limits[i].Exempt {
				verdict, units = ratelimit.Limited, room
			}
		}
	}
	if check.Reserve {
		_ = d.Settle(ctx, units) // what cannot be given back counts
	}
	return verdict, true
}

func (t *trials) count(w *Watch, result, reason string) {
	t.telemetry.Tried(w.method, w.limit.Name, result, reason)
	var one override.Tally
	switch result {
	case telemetry.Allowed:
		one.Allowed = 1
	case telemetry.Refused:
		one.Refused = 1
		w.count(TrialList(w.trial).Name, 1)
	default:
		one.Skipped = 1
	}
	t.add(w.trial.Run(), one)
}

func (t *trials) add(run override.Run, tally override.Tally) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.tallies[run] = t.tallies[run].Plus(tally)
}

// stopWaiting skips the calls that wait for a reservation, which a dead replica may have left.
func (t *trials) stopWaiting() {
	if t != nil {
		go t.limiter().StopWaiting() // await waits for them, within a bound
	}
}

// await returns once the calls that are being judged have been counted.
func (t *trials) await(ctx context.Context) {
	if t == nil {
		return
	}
	t.mu.Lock()
	judging := t.judging
	t.judging = &drain.Group{}
	t.mu.Unlock()
	judging.Wait(ctx)
}

// flush adds this replica's tallies to the trials.
func (t *trials) flush(ctx context.Context) error {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	tallies := t.tallies
	t.tallies = map[override.Run]override.Tally{}
	t.mu.Unlock()
	err := t.stores.Overrides.AddTallies(ctx, tallies)
	if errors.Is(err, redislink.ErrNotSent) { // so that an outage shows as skipped calls afterwards
		for run, tally := range tallies {
			t.add(run, tally)
		}
		return nil
	}
	return err
}
