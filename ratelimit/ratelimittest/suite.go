// Package ratelimittest checks that a [ratelimit.Store] keeps its promises.
package ratelimittest

import (
	"crypto/rand"
	"testing"
	"time"

	"github.com/protoguard/protoguard/internal/testing/conformance"
	"github.com/protoguard/protoguard/ratelimit"
)

// TestStore runs the conformance suite, in a few seconds of real time. The store
// may hold other data. Give it a generous timeout: any error fails the suite.
func TestStore(t *testing.T, store ratelimit.Store) {
	t.Helper()
	newSuite := func(t *testing.T, algorithm ratelimit.Algorithm) *suite {
		return &suite{
			T: conformance.T{T: t}, algorithm: algorithm, scope: rand.Text(),
			limiter: ratelimit.New(store, ratelimit.Options{}),
			other:   ratelimit.New(store, ratelimit.Options{}),
		}
	}
	for name, run := range quotaCases {
		t.Run("quota/"+name, func(t *testing.T) { run(newSuite(t, ratelimit.FixedWindow)) })
	}
	for name, algorithm := range map[string]ratelimit.Algorithm{
		"fixed": ratelimit.FixedWindow, "sliding": ratelimit.SlidingWindow,
		"token": ratelimit.TokenBucket, "leaky": ratelimit.LeakyBucket,
	} {
		for _, c := range cases {
			if algorithm == ratelimit.LeakyBucket && !c.leaky {
				continue
			}
			t.Run(name+"/"+c.name, func(t *testing.T) { c.run(newSuite(t, algorithm)) })
		}
	}
}

// A suite is one case on one algorithm, with two limiters as two replicas.
type suite struct {
	conformance.T
	algorithm      ratelimit.Algorithm
	scope          string
	limiter, other *ratelimit.Limiter
}

// long is a period of which no test sees a unit come back.
const long = 1000 * 24 * time.Hour

func (s *suite) rule(name string, count int64, per time.Duration) *ratelimit.Rule {
	return &ratelimit.Rule{
		Name: name, Scope: s.scope, Algorithm: s.algorithm, OnStoreError: ratelimit.OnStoreErrorRefuse,
		Limits: []ratelimit.Limit{{Count: count, Per: per}},
	}
}

func check(rule *ratelimit.Rule, cost int64) ratelimit.Check {
	return ratelimit.Check{Rule: rule, Key: "key", Cost: cost}
}

func reservation(rule *ratelimit.Rule, cost int64) ratelimit.Check {
	return ratelimit.Check{Rule: rule, Key: "key", Cost: cost, Reserve: true}
}

func (s *suite) take(want bool, checks ...ratelimit.Check) *ratelimit.Decision {
	s.Helper()
	d, err := s.limiter.Take(s.Context(), checks...)
	s.Must(err)
	if d.Allowed != want {
		s.Fatalf("allowed = %v, want %v: %+v", d.Allowed, want, d.Results)
	}
	return d
}

func (s *suite) inspect(rule *ratelimit.Rule) ratelimit.Result {
	s.Helper()
	result, err := s.other.Inspect(s.Context(), rule, "key")
	s.Must(err)
	return result
}

func (s *suite) remaining(rule *ratelimit.Rule, want ...int64) {
	s.Helper()
	for i, usage := range s.inspect(rule).Limits {
		if usage.Remaining != want[i] {
			s.Fatalf("rule %s, limit %d: %d remain, want %d", rule.Name, i, usage.Remaining, want[i])
		}
	}
}

func (s *suite) verdict(result ratelimit.Result, want ratelimit.Verdict) {
	s.Helper()
	if result.Verdict != want {
		s.Fatalf("the verdict is %v, want %v", result.Verdict, want)
	}
}
