package main

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/ground/duration"
)

func (s *session) reportSet(set admin.Override, replaced *admin.Override) error {
	s.dropUnfoundedProblem(&set)
	s.dropUnfoundedProblem(replaced)
	return s.report(struct {
		Set      admin.Override  `json:"set"`
		Replaced *admin.Override `json:"replaced,omitempty"`
	}{set, replaced}, func() {
		say("Set %s: %s", set.Rule, describeOverride(set))
		if replaced != nil {
			say("It replaces: %s", describeOverride(*replaced))
			sayTally("  ", *replaced)
		}
	})
}

// dropUnfoundedProblem removes an override's Problem if the session has no rules, since every
// override then looks as if its rule were gone.
func (s *session) dropUnfoundedProblem(o *admin.Override) {
	if o != nil && !s.given() && o.Rule != "" {
		o.Problem = ""
	}
}

func (s *session) reportOverrides(verb string, overrides []admin.Override) error {
	for i := range overrides {
		s.dropUnfoundedProblem(&overrides[i])
	}
	return s.report(overrides, func() {
		if len(overrides) == 0 {
			say("No overrides.")
		}
		for _, o := range overrides {
			say("%s%s: %s", verb, cmp.Or(o.Rule, "?"), describeOverride(o))
			sayTally("  ", o)
		}
	})
}

// sayTally says nothing of a live override.
func sayTally(indent string, o admin.Override) {
	t := o.Tally
	if t == nil {
		return
	}
	text := fmt.Sprintf("would have refused %d of %d calls since %s", t.Refused, t.Allowed+t.Refused, o.Set.Format(time.RFC3339))
	if t.Skipped > 0 {
		text += fmt.Sprintf("; %d more were not judged", t.Skipped)
	}
	say("%s%s", indent, text)
}

func describeEffect(o admin.Override) string {
	var effects []string
	for _, c := range o.Counts {
		effects = append(effects, fmt.Sprintf("%d per %s", c.Count, duration.FormatPeriod(c.Per, c.Period)))
	}
	if o.Permits != nil {
		effects = append(effects, fmt.Sprintf("%d at a time", *o.Permits))
	}
	if o.Shadow {
		effects = append(effects, "shadow")
	}
	if o.Off {
		effects = append(effects, "off")
	}
	if o.Trial {
		return "trial of " + strings.Join(effects, " and ")
	}
	return strings.Join(effects, " and ")
}

func describeOverride(o admin.Override) string {
	if o.Rule == "" {
		return fmt.Sprintf("NO EFFECT: %s (id %s)", o.Problem, o.ID)
	}
	who, lasts := "everyone", "until cleared"
	if o.KeyHash != "" {
		who = "one key"
	}
	if !o.Ends.IsZero() {
		lasts = "ends in " + span(o.For)
	}
	text := fmt.Sprintf("%s for %s on %s, %s (id %s)", describeEffect(o), who, cmp.Or(o.Method, "all methods"), lasts, o.ID)
	if o.Note != "" {
		text += fmt.Sprintf(" %q", o.Note)
	}
	if o.Problem != "" {
		text += " NO EFFECT: " + o.Problem
	}
	return text
}
