package admin

import (
	"context"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/journal"
	"github.com/protoguard/protoguard/internal/limiter"
	"github.com/protoguard/protoguard/internal/policy"
)

const (
	// settleTime lets what a running call has spent reach both the store and the ledger.
	settleTime = 2 * time.Second
	// A store remembers a billing period that awaits renewal for so long.
	overdueFor     = 400 * 24 * time.Hour
	examinedAtOnce = 256
)

// A LedgerCheck is the result of [Admin.CheckLedger].
type LedgerCheck struct {
	// Compared counts keys. Skipped counts those that these rules cannot address: their rule is gone, has
	// another key or is in a store out of reach, or a part of the key is a list, a map or a message.
	Compared    int          `json:"compared"`
	Skipped     int          `json:"skipped"`
	Differences []Difference `json:"differences"`
}

// A Difference is a key on whose current period the store and the ledger disagree.
type Difference struct {
	Rule string `json:"rule"`
	// Method is empty for a shared rule.
	Method    string    `json:"method,omitempty"`
	Key       []string  `json:"key"`
	PeriodEnd time.Time `json:"period_end,omitzero"`
	// The use leaves out reservations, what resets forgave, and what was used before there was a ledger.
	StoreUsed  int64 `json:"store_used"`
	LedgerUsed int64 `json:"ledger_used"`
	// The grants include what they have paid for in this period.
	StoreGranted  int64 `json:"store_granted"`
	LedgerGranted int64 `json:"ledger_granted"`
}

// CheckLedger compares the use and the grants of each quota's keys in the ledger with those in the
// store, and changes neither. The target may narrow it to a rule, a method, and keys that begin with
// some values. A key that differs is read again two seconds later, so that running calls do not show.
func (a *Admin) CheckLedger(ctx context.Context, t Target) (LedgerCheck, error) {
	books := a.backend().Books
	if !books.HasLedger() {
		return LedgerCheck{}, fail(ErrInvalid, "this needs a ledger, and none was given")
	}
	chosen, err := a.chooseCounters(t)
	if err != nil {
		return LedgerCheck{}, err
	}
	check := LedgerCheck{Differences: []Difference{}}
	var suspects []*comparison
	var failure error
	err = books.Counters(ctx, a.backend().Now().Add(-overdueFor), func(page []journal.Counter) error {
		var keys []*comparison
		for _, c := range page {
			if !chosen(c) {
				continue
			}
			if m, found := a.ruleOf(c); !found {
				check.Skipped++
			} else if m.rule.Quota && !m.rule.Shadow {
				keys = append(keys, &comparison{Counter: c, match: m})
			}
		}
		if failure = a.examine(ctx, keys); failure != nil {
			return failure
		}
		check.Compared += len(keys)
		suspects = append(suspects, slices.DeleteFunc(keys, func(c *comparison) bool { return !differs(c.latest) })...)
		return nil
	})
	if err == nil && len(suspects) > 0 {
		retry.Sleep(ctx, settleTime)
		failure = a.examine(ctx, suspects)
	}
	if failure != nil {
		return LedgerCheck{}, failure
	} else if err != nil {
		return LedgerCheck{}, unavailable(err)
	}
	for _, c := range suspects {
		if c.stillDiffers() {
			check.Differences = append(check.Differences, c.difference())
		}
	}
	slices.SortFunc(check.Differences, func(a, b Difference) int {
		return slices.Compare(append([]string{a.Rule, a.Method}, a.Key...), append([]string{b.Rule, b.Method}, b.Key...))
	})
	return check, nil
}

// chooseCounters returns whether the target covers a counter.
func (a *Admin) chooseCounters(t Target) (func(journal.Counter) bool, error) {
	if t.RawKey != "" {
		return nil, fail(ErrInvalid, "the ledger knows a key by its values, and not by a raw key")
	}
	begins := func(c journal.Counter) bool { return slices.Equal(c.Key[:min(len(c.Key), len(t.Key))], t.Key) }
	if strings.TrimSpace(t.Rule+t.Method) == "" {
		return begins, nil
	}
	matches, err := a.rateLimitsOn(t.Method)
	if strings.TrimSpace(t.Rule) != "" {
		matches, err = a.findRateLimits(t)
	}
	return func(c journal.Counter) bool {
		return begins(c) && slices.ContainsFunc(matches, func(m match[*policy.RateLimit]) bool { return counts(m, c) })
	}, err
}

// counts reports whether the counter is one of that rule's.
func counts(m match[*policy.RateLimit], c journal.Counter) bool {
	return m.rule.Name == c.Rule && (m.rule.Shared && c.Scope == "" || !m.rule.Shared && c.Scope == m.plan.FullMethod)
}

// ruleOf returns the rule and the key that lead to a counter of the ledger.
func (a *Admin) ruleOf(c journal.Counter) (match[*policy.RateLimit], bool) {
	for _, plan := range a.backend().Rules.Plans() {
		for _, rule := range plan.RateLimits {
			m := match[*policy.RateLimit]{plan: plan, rule: rule}
			if _, reachable := a.backend().RateLimitStores[rule.Store]; !counts(m, c) || !reachable {
				continue
			}
			m.key, _ = rule.KeyFromText(c.Key...) // the hash finds any failure
			if keyhash.Sum(c.Scope, c.Rule, m.key) == c.ID {
				return m, true
			}
		}
	}
	return match[*policy.RateLimit]{}, false
}

// A comparison is a key's last two readings.
type comparison struct {
	journal.Counter
	match           match[*policy.RateLimit]
	earlier, latest limiter.Examined
}

func (a *Admin) examine(ctx context.Context, keys []*comparison) error {
	inForce, err := a.readOverrides(ctx)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(examinedAtOnce)
	for _, key := range keys {
		group.Go(func() error {
			counters, err := a.countersOf([]match[*policy.RateLimit]{key.match}, inForce)
			if err != nil {
				return err
			}
			c := counters[0]
			key.earlier = key.latest
			if key.latest, err = c.books.Examine(ctx, c.target(Target{Key: key.Key}), c.now); err != nil {
				return unavailable(err)
			}
			return nil
		})
	}
	return group.Wait()
}

func differs(e limiter.Examined) bool {
	return e.Held < e.Recorded || e.Final > e.Recorded || e.StoredGrants != e.RecordedGrants
}

// stillDiffers is false where each side has caught up with what the other had, as on a busy key.
func (c *comparison) stillDiffers() bool {
	was, is := c.earlier, c.latest
	return differs(is) && was.Period == is.Period &&
		(is.Held < was.Recorded || was.Final > is.Recorded || was.StoredGrants != was.RecordedGrants && is.StoredGrants != is.RecordedGrants)
}

func (c *comparison) difference() Difference {
	e := c.latest
	d := Difference{
		Rule: c.Rule, Method: c.Scope, Key: c.Key,
		StoreUsed: e.Final, LedgerUsed: e.Recorded, StoreGranted: e.StoredGrants, LedgerGranted: e.RecordedGrants,
	}
	if e.Period.End > 0 {
		d.PeriodEnd = time.UnixMicro(e.Period.End).UTC()
	}
	return d
}

// checkRecorded fails if the servers have a ledger that would not get a change to the counter.
// Otherwise it reports whether they have a usage hook that this Admin cannot call.
func (a *Admin) checkRecorded(ctx context.Context, c *counter) (missesHook bool, err error) {
	marks, err := a.host().ServersMarks(ctx)
	if err != nil {
		return false, unavailable(err)
	}
	if marks.Ledger && c.limit.Billed && !c.books.HasLedger() {
		r, _ := a.host().Redis()
		return false, fail(ErrInvalid, "the servers keep a ledger, which would miss this change: give it with --ledger or Options.Ledger. "+
			"If they no longer do, delete the Redis key %q", r.Marks.LedgerKey())
	}
	return marks.Hook && !c.limit.Shadow, nil
}
