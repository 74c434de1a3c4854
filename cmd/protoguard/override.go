package main

import (
	"errors"
	"slices"
	"time"

	"github.com/protoguard/protoguard/admin"
)

type overrideCommand struct {
	Set     overrideSetCommand     `cmd:"" help:"Change a rate limit's count, put it in shadow or switch it off. Or change a lock's permits."`
	List    overrideListCommand    `cmd:"" help:"List the overrides in force, and what each trial would have refused."`
	Promote overridePromoteCommand `cmd:"" help:"Make a trial live."`
	Clear   overrideClearCommand   `cmd:"" help:"Remove an override or a trial."`
}

var errKeyOrEveryone = errors.New("give either the values of one key or --everyone")

type overrideSetCommand struct {
	counter
	Everyone bool          `help:"For all callers, in place of a key's values."`
	Count    []count       `help:"A new count, such as 50; with several limits, 50/1m, 50/month or 50/billing. May be repeated. A bare 0 blocks every call, whatever its grants, and stops running streams." sep:"none" placeholder:"N[/PER]"`
	Permits  *int          `help:"For a lock: how many calls may hold it at once. 0 refuses every new call." placeholder:"N"`
	Shadow   bool          `help:"Keep counting, but refuse no call."`
	Off      bool          `help:"Refuse no call, and count none. Quotas and metered limits are still counted and billed."`
	Trial    bool          `help:"Only count what the new count would refuse, beside the live limit."`
	For      time.Duration `help:"End after this time, such as 30m or 2d. Default: when it is cleared." placeholder:"DURATION"`
	Note     string        `help:"Why, for whoever finds it. Stored and logged as it is."`
}

func (c *overrideSetCommand) Run(s *session) error {
	// An unset shell variable must not turn one caller's override into everyone's.
	if c.Everyone == c.hasKey() {
		return errKeyOrEveryone
	}
	if err := s.requireNamespace(); err != nil {
		return err
	}
	change := admin.Change{Permits: c.Permits, Shadow: c.Shadow, Off: c.Off, Trial: c.Trial, For: c.For, Note: c.Note}
	for _, count := range c.Count {
		change.Counts = append(change.Counts, admin.Count(count))
	}
	set, replaced, err := s.admin.SetOverride(s.ctx, c.admin(), change)
	if err != nil {
		return err
	}
	if set.Permits != nil {
		if *set.Permits > 1 && s.declaresOnePermit(set) {
			warn("the lock is declared with one permit, so its handlers may count on running alone")
		}
	} else if c.hasKey() && !c.Trial {
		usages, _ := s.admin.Usage(s.ctx, c.admin()) // only for the hint
		if slices.ContainsFunc(usages, func(u admin.Usage) bool { return u.BannedFor > 0 && u.Enforced }) {
			warn("the key is banned, which no count changes: lift the ban with protoguard reset")
		}
		if !c.Shadow && !c.Off && slices.ContainsFunc(usages, func(u admin.Usage) bool { return !u.Enforced && u.Override != nil && u.Override.ID == set.ID }) {
			warn("the rule is declared as a shadow, so it refuses no call whatever its count")
		}
	}
	if c.Trial {
		if trial, _ := s.admin.Trial(s.ctx, c.admin()); trial.ID == set.ID { // only this knows of the other overrides
			set.Problem = trial.Problem
		}
	}
	return s.reportSet(set, replaced)
}

func (s *session) declaresOnePermit(o admin.Override) bool {
	methods, _ := s.admin.Explain(s.ctx, o.Method) // only for the hint
	return slices.ContainsFunc(methods, func(m admin.Method) bool {
		return slices.ContainsFunc(m.Rules, func(r admin.Rule) bool { return r.Name == o.Rule && r.Permits == 1 })
	})
}

type overrideListCommand struct{}

func (*overrideListCommand) Run(s *session) error {
	overrides, err := s.admin.Overrides(s.ctx)
	if err == nil && len(overrides) == 0 {
		err = s.requireNamespace()
	} else if err == nil {
		s.warnIfNamespaceUnused()
	}
	if err != nil {
		return err
	}
	return s.reportOverrides("", overrides)
}
