// Package safeguard refuses to serve a rule whose state would be lost unnoticed: because
// Redis evicts it, or because a deploy looks for it under other keys.
package safeguard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/protoguard/protoguard/internal/engine/keyscheme"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/redislink"
)

// A Safeguard watches over one rule. Most rate limits need none, and nil accepts every call.
type Safeguard struct {
	scheme *keyscheme.Entry // nil for a metered rule without a period
	// evictable is the Redis to ask about eviction, or nil. Only quotas need it, since
	// the stores of records and locks ask for themselves.
	evictable *redislink.Link
	inRedis   bool
}

// A Set collects the rules of one server, and makes their safeguards.
type Set struct {
	link          *redislink.Link
	allowEviction bool
	schemes       []*keyscheme.Entry
	mustLast      string // names the first rule whose state Redis must not evict
}

// NewSet returns an empty Set for a server whose Redis is behind link.
func NewSet(link *redislink.Link, allowEviction bool) *Set {
	return &Set{link: link, allowEviction: allowEviction}
}

// AddIdempotency adds a method's idempotency rule.
func (s *Set) AddIdempotency(method string, i *policy.Idempotency) *Safeguard {
	return s.add(method, &i.Rule, newScheme(method, &i.Rule, keyscheme.Scheme{Scope: i.ScopeParts()}))
}

// AddLock adds one of a method's locks, which needs no check at each call.
func (s *Set) AddLock(method string, l *policy.Lock) { s.add(method, &l.Rule, nil) }

// AddRateLimit adds one of a method's rate limits. It returns nil for a shadow rule, and
// for one that neither has a period nor is metered.
func (s *Set) AddRateLimit(method string, r *policy.RateLimit) *Safeguard {
	scheme := quotaScheme(method, r)
	if r.Shadow || scheme == nil && !r.Metered {
		return nil
	}
	added := s.add(method, &r.Rule, scheme)
	if added.inRedis && !s.allowEviction {
		added.evictable = s.link
	}
	return added
}

func (s *Set) add(method string, rule *policy.Rule, scheme *keyscheme.Entry) *Safeguard {
	added := &Safeguard{scheme: scheme, inRedis: storeBesideRedis(rule) == policy.RedisStore}
	if added.inRedis && s.mustLast == "" {
		s.mustLast = fmt.Sprintf("%s: rule %q", method, rule.Name)
	}
	if scheme != nil {
		s.schemes = append(s.schemes, scheme)
	}
	return added
}

// Start fails if Redis shows at once that one of the rules must not be served. If it
// reports that the record is in use, close the record with the server.
func (s *Set) Start(record *keyscheme.Record) (inUse bool, _ error) {
	ctx, cancel := s.link.Briefly()
	defer cancel()
	if s.mustLast != "" && !s.allowEviction {
		if err := s.link.CheckEviction(ctx); errors.Is(err, redislink.ErrEvicts) {
			return false, fmt.Errorf("%s cannot be kept in this Redis: %w", s.mustLast, err)
		}
	}
	if len(s.schemes) == 0 {
		return false, nil
	}
	err := record.Serve(ctx, s.schemes)
	return err == nil, err
}

// CompareKeys fails with [keyscheme.ErrChanged] if r is a quota in Redis, and the record
// shows that the servers make its keys in another way.
func CompareKeys(ctx context.Context, record *keyscheme.Record, method string, r *policy.RateLimit) error {
	scheme := quotaScheme(method, r)
	if scheme == nil || r.Shadow || scheme.Scheme.Store != policy.RedisStore {
		return nil
	}
	return record.Compare(ctx, scheme)
}

func storeBesideRedis(rule *policy.Rule) string { return cmp.Or(rule.Store, policy.RedisStore) }

// newScheme adds to scheme what all kinds of rule have.
func newScheme(method string, rule *policy.Rule, scheme keyscheme.Scheme) *keyscheme.Entry {
	scheme.Key, scheme.Store = rule.KeyParts(), storeBesideRedis(rule)
	return &keyscheme.Entry{Method: method, Rule: rule, Scheme: scheme, Volatile: scheme.Store == policy.MemoryStore}
}

// quotaScheme returns nil for a rule without a period.
func quotaScheme(method string, r *policy.RateLimit) *keyscheme.Entry {
	if !slices.ContainsFunc(r.Limits, func(l *policy.Limit) bool { return l.Period != "" }) {
		return nil
	}
	return newScheme(method, &r.Rule, keyscheme.Scheme{Shared: r.Shared})
}

// Check returns why the rule must not be served, or nil. If Redis is away and cannot tell,
// a rule that is kept elsewhere or that survivesOutage is served.
func (s *Safeguard) Check(ctx context.Context, survivesOutage bool) error {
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
