package policy

import (
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/protoguard/protoguard/internal/expr"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

const maxLabels, maxThresholds, maxPercent = 16, 16, 1000

var labelName = regexp.MustCompile(`^[a-z][a-z0-9_]{0,62}$`)

// billing compiles the options that are for an invoice, once r has its limits.
func (c *ruleCompiler) billing(option *protoguardv1.RateLimit, r *RateLimit) {
	r.SpendSource, r.spend = option.GetSpend(), c.units("spend", option.GetSpend(), expr.Units.AfterHandler())
	if r.SpendSource != "" && !r.Metered {
		c.mistake("spend", "needs metered: true")
	}
	c.labels(option.GetLabels(), r)
	for i, limit := range option.GetLimit() {
		field, l := fmt.Sprintf("limit[%d]", i), r.Limits[i]
		if l.StartsAt = limit.GetStartsAt(); l.StartsAt != "" && l.ResetsAt == "" {
			c.mistake(field+".starts_at", "needs resets_at, the end of the same period")
		} else if l.StartsAt != "" {
			l.startsAt = c.resetsAt(field+".starts_at", l.StartsAt)
		}
		l.OverageFrom, l.overageFrom = limit.GetOverageFrom(), c.units(field+".overage_from", limit.GetOverageFrom(), expr.Units)
		l.Varies = l.Varies || l.OverageFrom != ""
		for name, set := range map[string]bool{"overage_from": l.OverageFrom != "", "notify_at": len(limit.GetNotifyAt()) > 0} {
			if set && (l.Period == "" || l != r.Longest()) {
				c.mistake(field+"."+name, "is for the rule's longest limit, and that needs calendar or resets_at: move this limit to a rule of its own")
			}
		}
		if r.Prefetch > 0 && (l.StartsAt != "" || l.OverageFrom != "" || len(limit.GetNotifyAt()) > 0) {
			c.mistake("prefetch", "units that are charged ahead of their calls cannot follow starts_at, overage_from or notify_at: remove prefetch")
		}
		c.thresholds(field+".notify_at", limit.GetNotifyAt(), r)
	}
}

func (c *ruleCompiler) labels(labels map[string]string, r *RateLimit) {
	if len(labels) > maxLabels {
		c.mistake("labels", "a rule can have %d labels, and this one has %d", maxLabels, len(labels))
		return
	}
	r.Labels, r.labelNames = labels, slices.Sorted(maps.Keys(labels))
	for _, name := range r.labelNames {
		if !labelName.MatchString(name) {
			c.mistake("labels", "%q is no name for a label: use up to 63 lower-case letters, digits and underscores, and begin with a letter", name)
		}
		r.labels = append(r.labels, c.expression("labels."+name, labels[name], expr.AllowlistValue))
	}
}

func (c *ruleCompiler) thresholds(field string, percents []uint32, r *RateLimit) {
	if len(percents) > maxThresholds {
		c.mistake(field, "a limit can have %d thresholds, and this one has %d", maxThresholds, len(percents))
		return
	}
	for _, percent := range percents {
		if percent < 1 || percent > maxPercent {
			c.mistake(field, "%d is no share in percent, from 1 to %d", percent, maxPercent)
		}
		r.NotifyAt = append(r.NotifyAt, int64(percent))
	}
	slices.Sort(r.NotifyAt)
	r.NotifyAt = slices.Compact(r.NotifyAt)
}
