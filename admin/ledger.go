package admin

import (
	"context"
	"slices"
	"strings"
	"sync"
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
	// The overage is a part of the use.
	StoreOverage  int64 `json:"store_overage"`
	LedgerOverage int64 `json:"ledger_overage"`
}

// CheckLedger compares the use, the overage and the grants of each quota's keys in the ledger with those in the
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
	if _, err := a.serversMarks(ctx, true); err != nil {
		return LedgerCheck{}, err
	}
	since := a.backend().Now().Add(-overdueFor)
	readOverages := func() (overages, error) { return books.Overages(ctx, since) }
	firstOverages := sync.OnceValues(readOverages)
	check := LedgerCheck{Differences: []Difference{}}
	var suspects []*comparison
	var failure error
	err = books.Counters(ctx, since, func(page []journal.Counter) error {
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
		if failure = a.examine(ctx, keys, firstOverages); failure != nil {
			return failure
		}
		check.Compared += len(keys)
		suspects = append(suspects, slices.DeleteFunc(keys, func(c *comparison) bool { return !c.latest.differs() })...)
		return nil
	})
	if err == nil && len(suspects) > 0 {
		retry.Sleep(ctx, settleTime)
		failure = a.examine(ctx, suspects, readOverages)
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
	earlier, latest reading
}

type overages = map[journal.KeyPeriod]journal.Overage

// A reading is a key in the store and in the ledger.
type reading struct {
	limiter.Examined
	// billed is the range in which the store's overage agrees with the ledger's rows.
	billed journal.Overage
}

func (c *comparison) hasOverage() bool {
	return slices.ContainsFunc(c.match.rule.Limits, func(l *policy.Limit) bool { return l.OverageFrom != "" })
}

// examine calls readOverages only if a key can have any, since that reads many rows.
func (a *Admin) examine(ctx context.Context, keys []*comparison, readOverages func() (overages, error)) (err error) {
	var billed overages
	if slices.ContainsFunc(keys, (*comparison).hasOverage) {
		if billed, err = readOverages(); err != nil {
			return unavailable(err)
		}
	}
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
			e, err := c.books.Examine(ctx, c.target(Target{Key: key.Key}), c.now)
			if err != nil {
				return unavailable(err)
			}
			overage, found := billed[journal.KeyPeriod{Counter: key.ID, Period: e.Period}]
			overage.Most += e.Unrecorded
			if mayBePruned := !found && e.Period.End <= c.now.UnixMicro(); mayBePruned || !key.hasOverage() {
				overage = journal.Overage{Least: e.Overage, Most: e.Overage}
			}
			key.earlier, key.latest = key.latest, reading{e, overage}
			return nil
		})
	}
	return group.Wait()
}

func (r reading) differs() bool {
	return r.Held < r.Recorded || r.Final > r.Recorded || r.StoredGrants != r.RecordedGrants || r.Overage < r.billed.Least || r.Overage > r.billed.Most
}

// stillDiffers is false where each side has caught up with what the other had, as on a busy key.
func (c *comparison) stillDiffers() bool {
	was, is := c.earlier, c.latest
	return is.differs() && was.Period == is.Period &&
		(is.Held < was.Recorded || was.Final > is.Recorded || was.StoredGrants != was.RecordedGrants && is.StoredGrants != is.RecordedGrants ||
			is.Overage < min(was.billed.Least, is.billed.Least) || min(was.Overage, is.Overage) > is.billed.Most)
}

func (c *comparison) difference() Difference {
	e := c.latest
	d := Difference{
		Rule: c.Rule, Method: c.Scope, Key: c.Key,
		StoreUsed: e.Final, LedgerUsed: e.Recorded, StoreGranted: e.StoredGrants, LedgerGranted: e.RecordedGrants,
		StoreOverage: e.Overage, LedgerOverage: min(max(e.Overage, e.billed.Least), e.billed.Most),
	}
	if e.Period.End > 0 {
		d.PeriodEnd = time.UnixMicro(e.Period.End).UTC()
	}
	return d
}
