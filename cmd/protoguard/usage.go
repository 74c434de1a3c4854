package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/ground/duration"
)

// A target names a rule and one of its keys.
type target struct {
	Rule   string   `arg:"" help:"The rule's name, as in the refusal."`
	Values []string `arg:"" optional:"" name:"value" help:"The plain value of each part of its key, such as +15550100 or 203.0.113.7. Put -- before one that begins with a dash."`
	Method string   `short:"m" help:"Only this method. Default: all that have the rule."`
}

func (t target) admin() admin.Target {
	return admin.Target{Rule: t.Rule, Method: t.Method, Key: t.Values}
}

// A counter is the target of a rate limit, whose key may come from top.
type counter struct {
	target
	RawKey string `help:"A key as top prints it, in place of its values." placeholder:"KEY"`
}

func (c counter) admin() admin.Target {
	return admin.Target{Rule: c.Rule, Method: c.Method, Key: c.Values, RawKey: c.RawKey}
}

func (c counter) hasKey() bool { return len(c.Values) > 0 || c.RawKey != "" }

func (c counter) subject(u admin.Usage) string {
	if c.RawKey != "" {
		u.Rule += " --raw-key " + c.RawKey
	}
	return c.target.subject(u)
}

type usageCommand struct {
	counter
	AllRules bool `help:"Show the key in every rule that it fits. Give its values without a rule's name."`
}

func (c *usageCommand) read(s *session) ([]admin.Usage, error) {
	if !c.AllRules {
		return s.admin.Usage(s.ctx, c.admin())
	}
	if c.RawKey != "" {
		return nil, errors.New("a raw key belongs to one rule: give the key's values with --all-rules")
	}
	c.Values = append([]string{c.Rule}, c.Values...)
	return s.admin.UsageOfKey(s.ctx, c.Method, c.Values...)
}

func (c *usageCommand) Run(s *session) error {
	usages, err := c.read(s)
	if err == nil {
		err = s.requireNamespace()
	}
	if err != nil {
		return err
	}
	if slices.ContainsFunc(usages, func(u admin.Usage) bool { return u.Unrestored }) {
		cause := "the ledger could not be used, and ledger check will say why"
		if s.ledger == nil {
			cause = "the servers keep a ledger, so give it with --ledger"
		}
		warn("these figures are Redis's alone, and lack whatever it has lost: " + cause)
	}
	return s.report(usages, func() {
		for _, u := range usages {
			say("%s: %s", c.subject(u), summarize(u))
			sayLimits(u)
		}
	})
}

func sayLimits(u admin.Usage) {
	for _, l := range u.Limits {
		say("  %s", describeLimit(l))
	}
	if u.Override != nil {
		say("  OVERRIDE %s", describeOverride(*u.Override))
	}
}

type resetCommand struct{ counter }

func (c *resetCommand) Run(s *session) error {
	// First, or the reset could remove the only sign that the namespace is in use.
	if err := s.requireNamespace(); err != nil {
		return err
	}
	usages, err := s.admin.Reset(s.ctx, c.admin())
	if err != nil {
		return err
	}
	return s.report(usages, func() {
		for _, u := range usages {
			if len(u.Limits) > 0 && unused(u) {
				say("%s: nothing to reset", c.subject(u))
			} else {
				say("%s: reset", c.subject(u))
			}
			if u.BannedFor > 0 {
				say("  lifted a ban with %s to go", span(u.BannedFor))
			}
			for _, l := range u.Limits {
				if l.Used > 0 {
					say("  cleared %d used per %s", l.Used, duration.FormatPeriod(l.Per, l.Period))
				}
				if l.Granted > 0 {
					say("  kept %d granted", l.Granted)
				}
			}
			if u.Override != nil {
				say("  OVERRIDE %s", describeOverride(*u.Override))
			}
		}
	})
}

func (t target) subject(u admin.Usage) string {
	return fmt.Sprintf("%s%s on %s", u.Rule, quoted(t.Values), strings.Join(u.Methods, ", "))
}

// quoted shows the values as they were taken, stray spaces included.
func quoted(values []string) (text string) {
	for _, value := range values {
		text += fmt.Sprintf(" %q", value)
	}
	return text
}

func unused(u admin.Usage) bool {
	return u.BannedFor == 0 && !slices.ContainsFunc(u.Limits, func(l admin.LimitUsage) bool { return l.Used > 0 })
}

func summarize(u admin.Usage) (text string) {
	switch {
	case u.BannedFor > 0 && u.RetryAfter > u.BannedFor:
		text = "BANNED for " + span(u.BannedFor) + ", LIMITED for " + span(u.RetryAfter)
	case u.BannedFor > 0:
		text = "BANNED for " + span(u.BannedFor)
	case u.Limited && u.RetryAfter > 0:
		text = "LIMITED for " + span(u.RetryAfter)
	case u.Limited:
		text = "LIMITED"
	case unused(u):
		text = "nothing used"
	case slices.ContainsFunc(u.Limits, func(l admin.LimitUsage) bool { return l.CountFrom != "" && !l.CountSeen }):
		text = "room depends on the caller's count"
	case slices.ContainsFunc(u.Limits, func(l admin.LimitUsage) bool { return l.Remaining == 0 && l.OverageLeft > 0 }):
		text = "has room as overage"
	default:
		text = "has room"
	}
	if !u.Enforced {
		text += " (not enforced)"
	}
	return text
}

func describeLimit(l admin.LimitUsage) string {
	per := duration.FormatPeriod(l.Per, l.Period)
	text := fmt.Sprintf("per %s: %d of %d used, %d left", per, l.Used, l.Count, l.Remaining)
	switch {
	case l.CountFrom != "" && !l.CountSeen && l.Granted > 0:
		text = fmt.Sprintf("per %s: %d used of (%s), %d left of grants", per, l.Used, l.CountFrom, l.Granted)
	case l.CountFrom != "" && !l.CountSeen:
		text = fmt.Sprintf("per %s: %d used of (%s)", per, l.Used, l.CountFrom)
	case l.Granted > 0 && l.Remaining > 0:
		text += fmt.Sprintf(" (%d from grants)", l.Granted)
	}
	if l.Overage+l.OverageLeft > 0 {
		text += fmt.Sprintf(", %d as overage with room for %d more", l.Overage, l.OverageLeft)
	}
	switch end := l.PeriodEnd.Format(time.RFC3339); {
	case l.AwaitsRenewal && l.PeriodEnd.IsZero():
		text += ", no call has brought its end"
	case l.AwaitsRenewal:
		text += ", ended " + end + " and awaits renewal"
	case l.Period != "":
		text += ", ends " + end
	case l.Reset > 0:
		text += ", all back in " + span(l.Reset)
	}
	if l.CountSeen {
		text += "; the count is the last that a call brought"
	}
	return text
}
