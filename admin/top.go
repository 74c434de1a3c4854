package admin

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/protoguard/protoguard/internal/engine/top"
	"github.com/protoguard/protoguard/internal/engine/watch"
	"github.com/protoguard/protoguard/internal/expr/canonical"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/policy"
)

const defaultTopMinutes, defaultTopKeys = 5, 10

// TopOptions narrows [Admin.Top]. The zero value is ready to use.
type TopOptions struct {
	// Method keeps only the keys that count on this method. Totals stay those of the whole rule.
	Method string
	// Last is how far to look back, up to 15 minutes. It is rounded up to whole
	// minutes, and the current one is added. Default 5 minutes.
	Last time.Duration
	// Keys is the most in each ranking, up to 200. Default 10.
	Keys int
}

// Top lists the keys that have recently used a rate limit most, on all replicas.
type Top struct {
	Rule string `json:"rule"`
	// Since is by the store's clock.
	Since time.Time `json:"since"`
	// Charged counts units, once their charge is final.
	Charged Ranking `json:"charged"`
	// Refused counts calls, stream messages and Spends. For a rule in shadow,
	// they are those that it would have refused.
	Refused Ranking `json:"refused"`
	// Trials has an element for each of the rule's trials.
	Trials []TrialRanking `json:"trials,omitempty"`
}

// A TrialRanking counts the calls that a trial would have refused.
type TrialRanking struct {
	Trial   Override `json:"trial"`
	Refused Ranking  `json:"refused"`
}

// A Ranking is the keys with the highest counts, highest first.
type Ranking struct {
	// Total is exact, and covers all keys.
	Total int64 `json:"total"`
	// Error is how much too low a count can be, and is at most 0.5% of Total. No count is too high.
	// A key that was dropped from the summary had a count of at most Error.
	Error int64    `json:"error"`
	Keys  []TopKey `json:"keys"`
}

// A TopKey is one counter of a [Ranking].
type TopKey struct {
	Count int64 `json:"count"`
	// Method is empty for a shared rule.
	Method string `json:"method,omitempty"`
	// Key is for [Target.Key]. It is a caller's text, so escape it for display. It is empty
	// if a value is a list, a map, a message, not UTF-8, or longer than 126 bytes.
	Key []string `json:"key,omitempty"`
	// RawKey is for [Target.RawKey], and is safe to print. It is empty only for a rule without a key.
	RawKey string `json:"raw_key,omitempty"`
}

// Top returns the keys that a rate limit with track_top has charged and refused most.
// Another replica's calls show within about two seconds.
func (a *Admin) Top(ctx context.Context, rule string, opts TopOptions) (Top, error) {
	matches, err := a.findRateLimits(Target{Rule: rule, Method: opts.Method})
	if err != nil {
		return Top{}, err
	}
	name := matches[0].rule.Name
	store, reachable := a.host().Top()
	switch {
	case !slices.ContainsFunc(matches, func(m match[*policy.RateLimit]) bool { return m.rule.TrackTop }):
		return Top{}, fail(ErrInvalid, "%q stores its keys only as hashes: give it track_top: true, and deploy", name)
	case opts.Last < 0 || opts.Last > top.MaxMinutes*time.Minute:
		return Top{}, fail(ErrInvalid, "top looks back up to %dm, not %s", top.MaxMinutes, duration.Format(opts.Last))
	case opts.Keys < 0 || opts.Keys > top.Size:
		return Top{}, fail(ErrInvalid, "top lists up to %d keys, not %d", top.Size, opts.Keys)
	case !reachable:
		return Top{}, errNoRedis
	}
	a.host().Flush(ctx)
	inForce, err := a.readOverrides(ctx)
	if err != nil {
		return Top{}, err
	}
	oneMethod, result := strings.TrimSpace(opts.Method) != "", Top{Rule: name}
	lists := []top.List{{Rule: name, Name: top.Charged}, {Rule: name, Name: top.Refused}}
	for _, o := range inForce.Overrides {
		if o.Trial && o.Rule == name && (!oneMethod || o.Method == "" || o.Method == matches[0].plan.FullMethod) {
			lists, result.Trials = append(lists, watch.TrialList(o)), append(result.Trials, TrialRanking{Trial: inForce.export(o)})
		}
	}
	rankings := []*Ranking{&result.Charged, &result.Refused}
	for i := range result.Trials {
		rankings = append(rankings, &result.Trials[i].Refused)
	}
	minutes := cmp.Or(int((opts.Last+time.Minute-1)/time.Minute), defaultTopMinutes)
	for i, list := range lists {
		var summary *top.Summary
		if summary, result.Since, err = store.Read(ctx, list, minutes); err != nil {
			return Top{}, unavailable(err)
		}
		*rankings[i] = rank(summary, matches, oneMethod, cmp.Or(opts.Keys, defaultTopKeys))
	}
	return result, nil
}

func rank(s *top.Summary, matches []match[*policy.RateLimit], onlyMatches bool, most int) Ranking {
	r := Ranking{Total: s.Total, Error: s.Error, Keys: []TopKey{}}
	for _, item := range s.Ranked() {
		i := slices.IndexFunc(matches, func(m match[*policy.RateLimit]) bool {
			return m.rule.Shared && item.Method == "" || !m.rule.Shared && item.Method == m.plan.FullMethod
		})
		if i < 0 && onlyMatches {
			continue
		}
		key := TopKey{Count: s.Counts[item], Method: item.Method, RawKey: rawKey(matches[0].rule.Name, item.Key)}
		if i >= 0 {
			key.Key = valuesOf(matches[i].rule, item.Key)
		}
		if r.Keys = append(r.Keys, key); len(r.Keys) == most {
			break
		}
	}
	return r
}

// valuesOf returns nil unless the values lead back to this very key.
func valuesOf(rule *policy.RateLimit, key string) []string {
	values, ok := canonical.Scalars([]byte(key))
	if !ok || !utf8.ValidString(strings.Join(values, " ")) {
		return nil
	}
	if again, err := rule.KeyFromText(values...); err != nil || again != key {
		return nil
	}
	return values
}
