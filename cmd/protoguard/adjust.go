package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/protoguard/protoguard/admin"
	"github.com/protoguard/protoguard/internal/ground/duration"
	"github.com/protoguard/protoguard/internal/limiter"
)

// An adjustment has the arguments that grant, charge and refund share.
type adjustment struct {
	target
	Units units  `required:"" help:"How many, such as 500 or 1,000,000." placeholder:"N"`
	ID    string `required:"" help:"Names this change, as a payment or a ticket would. A repeat with the same ID changes nothing."`
}

const granted = "granted"

type grantCommand struct {
	adjustment
	UntilUsed bool   `help:"Keep what is left when the period ends." xor:"end"`
	Expires   expiry `help:"Keep it, whatever the period, for this long, such as 30d, or until this time or the start of this date. In UTC, unless it has an offset." placeholder:"WHEN" xor:"end"`
}

func (c *grantCommand) Run(s *session) error {
	change := admin.Adjustment{UntilUsed: c.UntilUsed, Expires: c.Expires.at}
	if !change.Expires.IsZero() && !change.Expires.After(time.Now()) {
		return fmt.Errorf("--expires: %s has passed", change.Expires.Format(time.RFC3339))
	}
	err := c.apply(s, s.admin.Grant, granted, change)
	if c.Expires.relative && errors.Is(err, limiter.ErrIDReused) {
		return fmt.Errorf("%w\nif this is a repeat, the first grant stands: a duration in --expires now gives a later end", err)
	}
	return err
}

// An expiry is a date, or a duration from now.
type expiry struct {
	at       time.Time
	relative bool
}

func (e *expiry) UnmarshalText(text []byte) error {
	var day date
	notDate := day.UnmarshalText(text)
	if notDate == nil {
		e.at = day.start(time.UTC)
		return nil
	}
	d, err := duration.Parse(string(text))
	if err != nil || d <= 0 {
		return fmt.Errorf("%w, nor a duration above zero, such as 30d or 12h", notDate)
	}
	*e = expiry{at: time.Now().UTC().Add(d).Add(time.Second).Truncate(time.Second), relative: true}
	return nil
}

// describeGrant says how long a new grant lasts, and what became of it.
func describeGrant(done admin.Adjusted, untilUsed bool) (text string) {
	switch {
	case untilUsed:
		text = " until it is used"
	case done.Expires.IsZero():
		text = " until the end of the period that the next call opens"
	default:
		text = " until " + done.Expires.Format(time.RFC3339)
	}
	if done.PaidDebt > 0 {
		text += fmt.Sprintf(", of which %d paid a debt", done.PaidDebt)
	}
	return text
}

type revokeCommand struct {
	target
	ID string `required:"" help:"The --id of the grant."`
}

func (c *revokeCommand) Run(s *session) error {
	if err := s.requireNamespace(); err != nil {
		return err
	}
	done, err := s.admin.Revoke(s.ctx, c.admin(), c.ID)
	if err != nil {
		return err
	}
	if done.Units == 0 {
		warn(fmt.Sprintf("the key has nothing left of a grant %q: if that surprises you, check the key and the ID", c.ID))
	}
	return s.report(done, func() {
		say("%s: revoked %d", c.subject(done.Usage), done.Units)
		sayLimits(done.Usage)
	})
}

// A correction changes an invoice.
type correction struct {
	adjustment
	SkipHook bool `help:"Go on although neither the servers' usage hook nor a ledger will hear of it."`
}

type chargeCommand struct{ correction }

func (c *chargeCommand) Run(s *session) error {
	return c.apply(s, s.admin.Charge, "charged", admin.Adjustment{SkipHook: c.SkipHook})
}

type refundCommand struct{ correction }

func (c *refundCommand) Run(s *session) error {
	return c.apply(s, s.admin.Refund, "refunded", admin.Adjustment{SkipHook: c.SkipHook})
}

type adjustFunc func(context.Context, admin.Target, admin.Adjustment) (admin.Adjusted, error)

func (c *adjustment) apply(s *session, adjust adjustFunc, verb string, change admin.Adjustment) error {
	if err := s.requireNamespace(); err != nil {
		return err
	}
	before, _ := s.admin.Usage(s.ctx, c.admin()) // only for the hint
	change.ID, change.Units = c.ID, int64(c.Units)
	done, err := adjust(s.ctx, c.admin(), change)
	if err != nil {
		return err
	}
	if !done.Duplicate && slices.ContainsFunc(before, unused) {
		warn("the key had used nothing: check its spelling")
	}
	if done.MissedHook {
		warn("the servers' usage hook has not heard of this")
	}
	return s.report(done, func() {
		outcome := fmt.Sprintf("%s %d", verb, done.Units)
		switch {
		case done.Duplicate:
			outcome = fmt.Sprintf("%q is a duplicate, so nothing changed", c.ID)
		case done.Units < int64(c.Units):
			outcome = fmt.Sprintf("%s only %d of %d", verb, done.Units, c.Units)
		}
		if verb == granted && !done.Duplicate {
			outcome += describeGrant(done, change.UntilUsed)
		}
		say("%s: %s", c.subject(done.Usage), outcome)
		sayLimits(done.Usage)
	})
}

type units int64

// wholeNumber matches "1000", "1_000" and "1,000".
const wholeNumber = `(\d+(?:_\d+)*|\d{1,3}(?:,\d{3})+)`

var unitsSyntax = regexp.MustCompile(`^\s*` + wholeNumber + `\s*$`)

func (u *units) UnmarshalText(text []byte) error {
	match := unitsSyntax.FindStringSubmatch(string(text))
	if match == nil {
		return fmt.Errorf("%q is not a number above zero in plain digits, such as 500 or 1,000,000", text)
	}
	n, err := parseWholeNumber(match[1])
	*u = units(n)
	return err
}

func parseWholeNumber(text string) (int64, error) {
	n, err := strconv.ParseInt(strings.NewReplacer(",", "", "_", "").Replace(text), 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%s is above 10^15", text)
	}
	return n, nil
}
