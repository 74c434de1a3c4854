package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/protoguard/protoguard/internal/engine/keyscheme"
	"github.com/protoguard/protoguard/internal/redislink"
	"github.com/protoguard/protoguard/ratelimit"
	"github.com/protoguard/protoguard/rules"
)

// A safeguard refuses a rule whose state would be lost unnoticed: to a Redis that evicts
// it, or to a deploy that looks for it under other keys. Most rate limits have none.
type safeguard struct {
	scheme *keyscheme.Entry // nil for a metered rule without a period
	// evictable is the guard's Redis if the rule is a quota in it, and eviction is not
	// allowed. The stores of records and locks make that check themselves.
	evictable *redislink.Link
	inRedis   bool
}

// openSafeguards gives the rules theirs, and fails if Redis shows at once that one refuses.
func (e *Engine) openSafeguards() error {
	if e.redis == nil {
		return nil
	}
	var schemes []*keyscheme.Entry
	var mustLast string // names some rule whose state Redis must not evict
	for _, plan := range e.Rules.Plans() {
		m := e.methods[plan.FullMethod]
		add := func(rule *rules.Rule, scheme *keyscheme.Entry) *safeguard {
			s := &safeguard{scheme: scheme, inRedis: storeBesideRedis(rule) == RedisStore}
			if s.inRedis && mustLast == "" {
				mustLast = fmt.Sprintf("%s: rule %q", m.FullMethod, rule.Name)
			}
			if scheme != nil {
				schemes = append(schemes, scheme)
			}
			return s
		}
		if i := m.Idempotency; i != nil {
			m.safeguard = add(&i.Rule, newScheme(m.FullMethod, &i.Rule, keyscheme.Scheme{Scope: i.ScopeParts()}))
		}
		for _, l := range m.Locks {
			add(&l.Rule, nil)
		}
		for _, l := range slices.Concat(m.admission, m.outcome, m.eachMessage) {
			scheme := quotaScheme(m.FullMethod, l.RateLimit)
			if l.Shadow || scheme == nil && !l.Metered {
				continue
			}
			if l.safeguard = add(&l.Rule, scheme); l.safeguard.inRedis && !e.config.AllowEviction {
				l.safeguard.evictable = e.redis.Link
			}
		}
	}
	ctx, cancel := e.redis.Link.Briefly()
	defer cancel()
	if mustLast != "" && !e.config.AllowEviction {
		if err := e.redis.Link.CheckEviction(ctx); errors.Is(err, redislink.ErrEvicts) {
			return fmt.Errorf("%s cannot be kept in this Redis: %w", mustLast, err)
		}
	}
	if len(schemes) == 0 {
		return nil
	}
	if err := e.redis.schemes.Serve(ctx, schemes); err != nil {
		return err
	}
	e.closers = append(e.closers, e.redis.schemes.Close)
	return nil
}

func storeBesideRedis(rule *rules.Rule) string { return cmp.Or(rule.Store, RedisStore) }

// newScheme completes what is special to the rule's kind.
func newScheme(method string, rule *rules.Rule, scheme keyscheme.Scheme) *keyscheme.Entry {
	scheme.Key, scheme.Store = rule.KeyParts(), storeBesideRedis(rule)
	return &keyscheme.Entry{Method: method, Rule: rule, Scheme: scheme, Volatile: scheme.Store == MemoryStore}
}

// quotaScheme returns nil for a rule without a period.
func quotaScheme(method string, r *rules.RateLimit) *keyscheme.Entry {
	if !slices.ContainsFunc(r.Limits, func(l *rules.Limit) bool { return l.Period != "" }) {
		return nil
	}
	return newScheme(method, &r.Rule, keyscheme.Scheme{Shared: r.Shared})
}

// CompareKeys fails with [keyscheme.ErrChanged] if the servers make a quota's keys in another
// way than l, so that an operator's grant would reach no caller.
func (r *Redis) CompareKeys(ctx context.Context, method string, l *rules.RateLimit) error {
	scheme := quotaScheme(method, l)
	if scheme == nil || l.Shadow || scheme.Scheme.Store != RedisStore {
		return nil
	}
	return r.schemes.Compare(ctx, scheme)
}

// check returns why the rule must not be served, or nil. Where the answer needs a Redis that
// is away, a rule that is to work without Redis goes on.
func (s *safeguard) check(ctx context.Context, survivesOutage bool) error {
	if s == nil {
		return nil
	}
	err := s.scheme.Check(ctx)
	if err == nil && s.evictable != nil {
		err = s.evictable.CheckEviction(ctx)
	}
	switch {
	case err == nil, errors.Is(err, keyscheme.ErrChanged), errors.Is(err, redislink.ErrEvicts):
		return err
	case !s.inRedis, survivesOutage && !errors.Is(err, redislink.ErrOverloaded):
		return nil
	}
	return err
}

// checkQuota is check for a rate limit, as overrides have it. One that never refuses for
// its store's sake counts on as best it can.
func (c *call) checkQuota(l *RateLimit, rule *ratelimit.Rule) error {
	if l.safeguard == nil || rule.Shadow || rule.OnStoreError == ratelimit.OnStoreErrorAllow {
		return nil
	}
	if err := l.safeguard.check(c.Context, rule.OnStoreError == ratelimit.OnStoreErrorLocal); err != nil {
		return c.storeFailed(&l.Rule, err)
	}
	return nil
}
