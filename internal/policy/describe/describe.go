// Package describe puts a method's rules into words, for the Markdown page and
// for operators alike.
package describe

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/policy"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// The kinds of rule.
const (
	RateLimit   = "rate limit"
	Idempotency = "idempotency"
	Lock        = "lock"
	Shed        = "shed"
)

// A Rule is one rule, and short sentences about it.
type Rule struct {
	*policy.Rule
	Kind  string
	Facts []string
}

// Plan lists the rules in the order in which a call meets them. code marks up
// each expression and name.
func Plan(plan *policy.Plan, code func(string) string) []Rule {
	w := writer{code: code}
	limits := func(afterKey, eachMessage bool) {
		for _, r := range plan.RateLimits {
			late := r.Outcome || r.Quota && plan.Idempotency != nil && !r.EachMessage
			if late == afterKey && r.EachMessage == eachMessage {
				w.add(RateLimit, &r.Rule, w.rateLimit(r))
			}
		}
	}
	for _, s := range plan.Sheds {
		w.add(Shed, &s.Rule, w.shed(s))
	}
	limits(false, false)
	if i := plan.Idempotency; i != nil {
		w.add(Idempotency, &i.Rule, w.idempotency(i))
	}
	limits(true, false)
	for _, l := range plan.Locks {
		w.add(Lock, &l.Rule, w.lock(l))
	}
	limits(false, true)
	return w.rules
}

type writer struct {
	code  func(string) string
	rules []Rule
}

func (w *writer) add(kind string, rule *policy.Rule, facts []string) {
	if rule.KeyVersion > 0 {
		facts = append(facts, fmt.Sprint("Key version: ", rule.KeyVersion))
	}
	if rule.Store != "" {
		facts = append(facts, "Store: "+w.code(rule.Store))
	}
	if rule.OnReject != "" {
		facts = append(facts, "Refusals are answered by "+w.code(rule.OnReject))
	}
	w.rules = append(w.rules, Rule{Rule: rule, Kind: kind, Facts: facts})
}

func (w *writer) rateLimit(r *policy.RateLimit) []string {
	algorithm := strings.ToLower(strings.ReplaceAll(strings.TrimPrefix(r.Algorithm.String(), "ALGORITHM_"), "_", " "))
	var facts []string
	for _, l := range r.Limits {
		fact := w.count(l.Count, l.CountFrom) + " per " + duration.FormatPeriod(l.Per, l.Period)
		switch {
		case l.Location != nil:
			fact += ", by the calendar in " + l.Location.String()
		case l.StartsAt != "":
			fact += ", which starts at " + w.code(l.StartsAt) + " and ends at " + w.code(l.ResetsAt)
		case l.ResetsAt != "":
			fact += ", which ends at " + w.code(l.ResetsAt)
		default:
			fact += ", " + algorithm
		}
		if r.Algorithm == protoguardv1.Algorithm_ALGORITHM_TOKEN_BUCKET && l.Burst > 0 {
			fact += fmt.Sprintf(", in bursts of up to %d", l.Burst)
		}
		if l.OverageFrom != "" {
			fact += ", and then " + w.count(0, l.OverageFrom) + " as overage"
		}
		facts = append(facts, fact)
	}
	facts = append(facts, w.key(&r.Rule))
	add := func(applies bool, fact string) {
		if applies {
			facts = append(facts, fact)
		}
	}
	add(r.Outcome && !r.Metered, "Charged by the call's outcome")
	add(r.Metered, "Metered: charged what the handler spends")
	add(r.SpendSource != "", "Each response spends "+w.code(r.SpendSource))
	for _, name := range slices.Sorted(maps.Keys(r.Labels)) {
		facts = append(facts, "Label "+w.code(name)+": "+w.code(r.Labels[name]))
	}
	add(len(r.NotifyAt) > 0, "Notifies at "+percentages(r.NotifyAt))
	add(r.EachMessage, "Charged for each message received")
	add(r.Shared, "Shared with other methods")
	add(r.Wait > 0, "A call waits up to "+duration.Format(r.Wait)+" for room")
	add(r.Ban > 0, "Hitting the limit brings a ban of "+duration.Format(r.Ban))
	add(r.Prefetch > 0, fmt.Sprintf("Each replica prefetches up to %d units", r.Prefetch))
	add(r.TrackTop, "Its busiest keys are stored, for "+w.code("protoguard top"))
	add(r.Shadow, "Counted, but not enforced")
	return facts
}

func (w *writer) idempotency(i *policy.Idempotency) []string {
	key := w.key(&i.Rule) + " (optional)"
	if i.Required {
		key = w.key(&i.Rule) + " (required)"
	}
	return []string{
		key,
		"Scope: " + w.codes(i.ScopeSource),
		"Results are kept for " + duration.Format(i.TTL),
		"A duplicate " + waits(i.Wait),
	}
}

func (w *writer) lock(l *policy.Lock) []string {
	facts := []string{
		w.count(int64(l.Permits), l.PermitsFrom) + " at a time",
		w.key(&l.Rule),
		"A call " + waits(l.Wait),
	}
	if l.SparesDeadline {
		facts[2] += ", or until halfway to its deadline"
	}
	switch l.OnStoreError {
	case protoguardv1.OnStoreError_ON_STORE_ERROR_LOCAL:
		return append(facts, "While its store fails, each replica counts its own calls")
	case protoguardv1.OnStoreError_ON_STORE_ERROR_ALLOW:
		return append(facts, "While its store fails, calls pass")
	default:
		return facts
	}
}

func (w *writer) shed(s *policy.Shed) []string {
	limit := "Each replica finds how many calls may run at once"
	switch {
	case s.Min == s.Max:
		limit = fmt.Sprintf("%d at a time on each replica", s.Max)
	case s.Max > 0:
		limit += fmt.Sprintf(", from %d to %d", s.Min, s.Max)
	case s.Min > 1:
		limit += fmt.Sprintf(", at least %d", s.Min)
	}
	facts := []string{limit}
	if s.Priority != "" {
		facts = append(facts, "Priority: "+w.code(s.Priority))
	}
	if len(s.KeySource) > 0 {
		facts = append(facts, "A fair share for each: "+w.codes(s.KeySource))
	}
	if facts = append(facts, "A call "+waits(s.Wait)); s.Shadow {
		facts = append(facts, "Counted, but not enforced")
	}
	return facts
}

func (w *writer) count(count int64, from string) string {
	if from != "" {
		return "(" + w.code(from) + ")"
	}
	return strconv.FormatInt(count, 10)
}

func percentages(shares []int64) string {
	texts := make([]string, len(shares))
	for i, share := range shares {
		texts[i] = fmt.Sprint(share, "%")
	}
	return strings.Join(texts, ", ")
}

func waits(d time.Duration) string {
	if d == 0 {
		return "does not wait"
	}
	return "waits up to " + duration.Format(d)
}

func (w *writer) key(rule *policy.Rule) string {
	if len(rule.KeySource) == 0 {
		return "One for all callers"
	}
	return "Key: " + w.codes(rule.KeySource)
}

func (w *writer) codes(texts []string) string {
	spans := make([]string, len(texts))
	for i, text := range texts {
		spans[i] = w.code(text)
	}
	return strings.Join(spans, ", ")
}
