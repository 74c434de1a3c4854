package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/protoguard/protoguard/admin"
)

// An overrideName picks an override that was set, by its target or its ID.
type overrideName struct {
	Rule     string   `arg:"" optional:"" help:"The rule's name."`
	Values   []string `arg:"" optional:"" name:"value" help:"The key's values, as they were set. Default: the one for everyone."`
	RawKey   string   `help:"A key as top prints it, in place of its values." placeholder:"KEY"`
	Method   string   `short:"m" help:"The method, if it was set for one."`
	Everyone bool     `hidden:""` // so that a line of history can be reused
	ID       string   `help:"Its ID, from the list, in place of the rule and key."`
}

func (n overrideName) Validate() error {
	if n.Everyone && (len(n.Values) > 0 || n.RawKey != "") {
		return errKeyOrEveryone
	}
	return nil
}

func (n overrideName) byTarget() bool {
	return n.Rule != "" || n.Method != "" || n.RawKey != "" || n.Everyone
}

func (n overrideName) admin() admin.Target {
	return admin.Target{Rule: n.Rule, Method: n.Method, Key: n.Values, RawKey: n.RawKey}
}

// pointToList adds a hint to an error that a mistyped name may have caused.
func pointToList(err error) error {
	if errors.Is(err, admin.ErrNotFound) || errors.Is(err, admin.ErrInvalid) {
		return fmt.Errorf("%w\n`protoguard override list` shows the IDs for --id", err)
	}
	return err
}

type overridePromoteCommand struct {
	overrideName
	For time.Duration `help:"End after this time. Default: when it is cleared, whenever the trial was to end." placeholder:"DURATION"`
}

func (c *overridePromoteCommand) Run(s *session) error {
	if c.byTarget() == (c.ID != "") || c.byTarget() && c.Rule == "" {
		return errors.New("give either a rule or --id")
	}
	if err := s.requireNamespace(); err != nil {
		return err
	}
	trial := admin.Override{ID: c.ID}
	if c.ID == "" {
		var err error
		if trial, err = s.admin.Trial(s.ctx, c.admin()); err != nil {
			return pointToList(err)
		}
	}
	set, replaced, err := s.admin.PromoteTrial(s.ctx, trial.ID, c.For)
	if err != nil {
		return pointToList(err)
	}
	return s.reportSet(set, replaced)
}

type overrideClearCommand struct {
	overrideName
	Trial bool `help:"Remove the trial, and not the live override."`
	All   bool `help:"Remove every override and trial of the namespace."`
}

func (c *overrideClearCommand) Run(s *session) error {
	cleared, err := c.clear(s)
	if errors.Is(err, admin.ErrNotFound) || err == nil && len(cleared) == 0 {
		err = cmp.Or(s.requireNamespace(), err)
	}
	if err != nil {
		return err
	}
	return s.reportOverrides("Cleared ", cleared)
}

func (c *overrideClearCommand) clear(s *session) ([]admin.Override, error) {
	var cleared admin.Override
	var err error
	switch {
	case c.Trial && c.All:
		return nil, errors.New("--all removes the live overrides too: name a trial by its rule or --id")
	case c.All && c.ID == "" && !c.byTarget():
		return s.admin.ClearAllOverrides(s.ctx)
	case c.ID != "" && !c.All && !c.byTarget():
		cleared, err = c.clearByID(s)
	case c.Rule != "" && !c.All && c.ID == "":
		cleared, err = c.clearByTarget(s)
	default:
		return nil, errors.New("give exactly one of a rule, --id and --all")
	}
	return []admin.Override{cleared}, pointToList(err)
}

func (c *overrideClearCommand) clearByID(s *session) (admin.Override, error) {
	if c.Trial { // the ID may be that of the live one, a line above it in the list
		all, err := s.admin.Overrides(s.ctx)
		if err != nil {
			return admin.Override{}, err
		}
		if slices.ContainsFunc(all, func(o admin.Override) bool { return !o.Trial && strings.EqualFold(o.ID, strings.TrimSpace(c.ID)) }) {
			return admin.Override{}, fmt.Errorf("%q is the ID of a live override, not of a trial", c.ID)
		}
	}
	return s.admin.ClearOverrideByID(s.ctx, c.ID)
}

func (c *overrideClearCommand) clearByTarget(s *session) (admin.Override, error) {
	trial, noTrial := s.admin.Trial(s.ctx, c.admin())
	switch {
	case c.Trial && noTrial != nil:
		return trial, noTrial
	case c.Trial:
		return s.admin.ClearOverrideByID(s.ctx, trial.ID)
	}
	cleared, err := s.admin.ClearOverride(s.ctx, c.admin())
	if errors.Is(err, admin.ErrNotFound) && noTrial == nil {
		err = fmt.Errorf("%w, only a trial: add --trial", err)
	}
	return cleared, err
}
