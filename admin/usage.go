package admin

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/engine/billing"
	"github.com/protoguard/protoguard/internal/engine/override"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/ratelimit"
)

// A Usage is where one key stands with one rate limit. Without a call to evaluate them for, it
// cannot take account of when or allowlists, and for count_from it goes by the count that a call
// last brought. In JSON, a figure that is not known is null.
type Usage struct {
	Rule string `json:"rule"`
	// Methods has more than one element for a shared rule.
	Methods []string `json:"methods"`
	// Limited says that a limit has no room for a call of cost 1. Where a limit has
	// CountFrom and not CountSeen, false means that this is not known.
	Limited bool `json:"limited"`
	// BannedFor is what is left of a ban.
	BannedFor time.Duration `json:"banned_for_ns"`
	// RetryAfter is the time until such a call passes. It is zero if waiting will
	// not help, or if the time depends on an unknown count or a renewal.
	RetryAfter time.Duration `json:"retry_after_ns"`
	// Enforced is false for a rule that is in shadow or switched off.
	Enforced bool `json:"enforced"`
	// Unrestored says that the servers keep a ledger for this rule, which was not given or
	// could not be read. If the store has lost the key, the figures lack its use and its grants.
	Unrestored bool `json:"unrestored,omitempty"`
	// Limits is empty where [Admin.Reset] cleared a value that could not be read.
	Limits []LimitUsage `json:"limits"`
	// Override is the one that governs the key, or nil.
	Override *Override `json:"override,omitempty"`
}

// A LimitUsage is one limit of a [Usage].
type LimitUsage struct {
	// Per is zero where Period is set: to "hour", "day", "week", "month" or "year" for
	// a calendar, or to "billing" for resets_at.
	Per    time.Duration `json:"per_ns"`
	Period string        `json:"period,omitempty"`
	// PeriodEnd is the end of the period or fixed window, in the limit's time zone or
	// else UTC. It is zero before a window opens, and until a call has brought resets_at.
	PeriodEnd time.Time `json:"period_end,omitzero"`
	// AwaitsRenewal marks a billing period whose end has passed or is not known. Its use
	// counts until a call brings a later end, so Reset is unknown and zero.
	AwaitsRenewal bool `json:"awaits_renewal,omitempty"`
	// Used includes reservations and what grants paid for, and may exceed Count. If calls are
	// queued, it is what will have been used once the last of them has had its turn.
	Used int64 `json:"used"`
	// CountFrom is set where an expression gives each call its count. With CountSeen, Count is the
	// one that a call last brought. Without, Count and Remaining are unknown and zero, as is a bucket's Reset.
	CountFrom string `json:"count_from,omitempty"`
	CountSeen bool   `json:"count_seen,omitempty"`
	// Count is the size in force; for a token bucket, its capacity.
	Count     int64 `json:"count"`
	Remaining int64 `json:"remaining"`
	// Granted is what is left of the key's grants. Remaining includes it.
	Granted int64 `json:"granted"`
	// Overage is the part of Used that was served under overage_from. OverageLeft is how much more may
	// be, by the value that a call last brought. Remaining leaves that out.
	Overage     int64 `json:"overage,omitempty"`
	OverageLeft int64 `json:"overage_left,omitempty"`
	// Reset is the time until all the room is back.
	Reset time.Duration `json:"reset_ns"`
}

// Usage returns what a key has used, with one element for each counter: a shared rule has one, and
// any other rule has one for each method. It changes nothing, except that with a ledger it first
// restores what the store has lost of the key.
func (a *Admin) Usage(ctx context.Context, t Target) ([]Usage, error) {
	counters, err := a.findCounters(ctx, t)
	if err != nil {
		return nil, err
	}
	return a.readAll(ctx, counters, t)
}

// UsageOfKey is [Admin.Usage] for every rate limit whose key could have these values, and whose
// store is in reach. A method narrows it to that method's rules.
func (a *Admin) UsageOfKey(ctx context.Context, method string, key ...string) ([]Usage, error) {
	all, err := a.rateLimitsOn(method)
	if err != nil {
		return nil, err
	}
	var matches []match[*policy.RateLimit]
	for _, m := range all {
		_, reachable := a.backend().RateLimitStores[m.rule.Store]
		if m.key, err = m.rule.KeyFromText(key...); err == nil && reachable {
			matches = append(matches, m)
		}
	}
	if len(matches) == 0 {
		return nil, fail(ErrInvalid, "no rate limit in reach has a key that fits %.100q: give one value for each part of the key", key)
	}
	inForce, err := a.readOverrides(ctx)
	if err != nil {
		return nil, err
	}
	counters, err := a.countersOf(matches, inForce)
	if err != nil {
		return nil, err
	}
	return a.readAll(ctx, counters, Target{Key: key})
}

func (a *Admin) readAll(ctx context.Context, counters []*counter, t Target) (usages []Usage, err error) {
	if i := slices.IndexFunc(counters, (*counter).isBilledQuota); i >= 0 {
		given := counters[i].books.HasLedger()
		marks, err := a.serversMarks(ctx, given)
		if errors.Is(err, ErrInvalid) {
			return nil, err
		}
		for _, c := range counters {
			c.storeOnly = err != nil // the ledger may not be the servers'
			c.usage.Unrestored = c.isBilledQuota() && (given || marks.Ledger != "")
		}
	}
	usages = make([]Usage, len(counters))
	for i, c := range counters {
		if usages[i], err = c.read(ctx, t); err != nil {
			return nil, unavailable(err)
		}
	}
	return usages, nil
}

// Reset forgets what a key has used and lifts its ban. What is left of its grants stays. It
// returns the usage as it was just before, so that you can tell whether it was the right key.
func (a *Admin) Reset(ctx context.Context, t Target) ([]Usage, error) {
	counters, err := a.findCounters(ctx, t)
	if err != nil {
		return nil, err
	}
	usages := make([]Usage, len(counters))
	for i, c := range counters {
		if _, err := a.checkRecorded(ctx, c); err != nil {
			return nil, err
		}
		if t.RawKey != "" && c.books.Records(c.limit) {
			return nil, fail(ErrInvalid, "the ledger records a reset under the key's values: give those, and not a raw key")
		}
		usages[i], _ = c.read(ctx, t) // a reset is the cure for a damaged value
	}
	for _, c := range counters {
		if err := c.books.Reset(ctx, c.target(t)); err != nil {
			return nil, unavailable(err)
		}
	}
	return usages, nil
}

// A counter is the state of one key, and the override under which it is judged.
type counter struct {
	books    *billing.Books
	limit    *rate.Limit
	key      string
	override *override.Override
	usage    Usage     // all but the figures
	now      time.Time // by the store's clock
	// storeOnly keeps read from restoring the key.
	storeOnly bool
}

func (c *counter) isBilledQuota() bool { return c.limit.Billed && c.limit.Quota }

func (a *Admin) findCounters(ctx context.Context, t Target) ([]*counter, error) {
	matches, err := a.findRateLimits(t)
	if err != nil {
		return nil, err
	}
	if err := withKeys(matches, t); err != nil {
		return nil, err
	}
	inForce, err := a.readOverrides(ctx)
	if err != nil {
		return nil, err
	}
	return a.countersOf(matches, inForce)
}

func (a *Admin) countersOf(matches []match[*policy.RateLimit], inForce overrides) ([]*counter, error) {
	var counters []*counter
	for _, m := range matches {
		store, err := storeOf(a.backend().RateLimitStores, &m.rule.Rule)
		if err != nil {
			return nil, err
		}
		o := inForce.table.For(m.plan.FullMethod, m.rule.Name).For(m.rule.Name, m.key)
		i := slices.IndexFunc(counters, func(c *counter) bool {
			return m.rule.Shared && c.limit.Shared && c.limit.Name == m.rule.Name &&
				c.key == m.key && c.override == o && c.limit.Ban == m.rule.Ban
		})
		if i < 0 {
			c := &counter{books: a.backend().Books, limit: rate.Bind(m.plan, m.rule, store), key: m.key, override: o}
			c.now = a.storeTime(inForce)
			c.usage = Usage{Rule: m.rule.Name, Enforced: !c.limit.Under(o).Shadow && (o == nil || !o.Off), Limits: []LimitUsage{}}
			if o != nil {
				c.usage.Override = new(inForce.export(o))
			}
			i, counters = len(counters), append(counters, c)
		}
		counters[i].usage.Methods = append(counters[i].usage.Methods, m.plan.FullMethod)
	}
	return counters, nil
}

// storeTime is Redis's time as of the overrides, or else that of the memory stores.
func (a *Admin) storeTime(inForce overrides) time.Time {
	if inForce.Now.IsZero() {
		return a.backend().Now()
	}
	return inForce.Now
}

// countIsUnknown reports whether only a call could give the count of limit i.
func (c *counter) countIsUnknown(i int) bool {
	l := c.limit.Limits[i]
	_, fixed := c.override.CountFor(l.Per, l.Period)
	return l.CountFrom != "" && !fixed
}

// rule returns the limiter's rule, with stand-ins for count_from, overage_from and resets_at, which only
// a call could evaluate. The stand-ins neither change a bucket's rate nor begin a billing period.
func (c *counter) rule() *ratelimit.Rule {
	rule := *c.limit.Under(c.override)
	rule.Limits = slices.Clone(rule.Limits)
	for i := range rule.Limits {
		if c.countIsUnknown(i) {
			rule.Limits[i].Count = override.MaxCount
		}
		if c.limit.Limits[i].OverageFrom != "" {
			rule.Limits[i].Overage = override.MaxCount
		}
	}
	return &rule
}

// target has no values for a raw key.
func (c *counter) target(t Target) billing.Target {
	values, _ := c.limit.KeyValuesFromText(t.Key...) // findCounters has checked them
	return billing.Target{Method: c.usage.Methods[0], Limit: c.limit, Rule: c.rule(), Key: c.key, Values: values}
}

func (c *counter) read(ctx context.Context, t Target) (Usage, error) {
	result, restored, err := c.books.Inspect(ctx, c.target(t), !c.storeOnly)
	if err != nil {
		return c.usage, err
	}
	u := c.usageOf(result)
	u.Unrestored = u.Unrestored && !restored
	return u, nil
}

func (c *counter) usageOf(result ratelimit.Result) Usage {
	u := c.usage
	u.RetryAfter, u.BannedFor = result.RetryAfter, result.BannedFor
	_, blocked := c.limit.BlockedBy(c.override, c.limit.Bound)
	for i, l := range c.limit.Limits {
		got := result.Limits[i]
		limit := LimitUsage{
			Per: l.Per, Period: l.Period, PeriodEnd: got.PeriodEnd,
			Used: got.Used, Count: got.Count, Remaining: got.Remaining, Granted: got.Granted, Reset: got.Reset,
			Overage: got.Overage, OverageLeft: got.OverageLeft,
		}
		if l.Location != nil {
			limit.PeriodEnd = got.PeriodEnd.In(l.Location)
		}
		if c.countIsUnknown(i) {
			if limit.CountFrom, limit.CountSeen = oneLine(l.CountFrom), got.Count < override.MaxCount; !limit.CountSeen {
				limit.Count, limit.Remaining = 0, 0
			}
		}
		if blocked && limit.Count == 0 { // whatever its grants
			limit.Remaining, limit.OverageLeft = 0, 0
		}
		if l.Period == "" && c.limit.Bound.Algorithm >= ratelimit.TokenBucket && limit.Count == 0 {
			limit.Reset, u.RetryAfter = 0, u.BannedFor // the rate is not known
		}
		if l.Period == duration.Billing && !got.PeriodEnd.After(c.now) {
			limit.AwaitsRenewal, limit.Reset = true, 0
			if got.Full {
				u.RetryAfter = u.BannedFor
			}
		}
		u.Limits, u.Limited = append(u.Limits, limit), u.Limited || got.Full
	}
	if blocked {
		u.Limited, u.RetryAfter = true, 0
	}
	return u
}
