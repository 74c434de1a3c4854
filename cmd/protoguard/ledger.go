package main

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/protoguard/protoguard/admin"
)

var (
	errDiffers  = errors.New("the ledger and Redis differ")
	errNoLedger = errors.New("give the database of the servers' ledger with --ledger or PROTOGUARD_LEDGER")
)

type ledgerCommand struct {
	Check  ledgerCheckCommand  `cmd:"" help:"Compare each quota's use, overage and grants in Redis with the ledger. It changes nothing."`
	Report ledgerReportCommand `cmd:"" help:"Sum the ledger by key, period and label. It needs neither rules nor Redis."`
	Prune  ledgerPruneCommand  `cmd:"" help:"Delete old rows of protoguard_usage, in every namespace. It needs neither rules nor Redis."`
}

type ledgerCheckCommand struct {
	Rule   string   `arg:"" optional:"" help:"Only this rule."`
	Values []string `arg:"" optional:"" name:"value" help:"Only the keys that begin with these values."`
}

// Run does not require a sign of the servers, since an emptied Redis has none.
func (c *ledgerCheckCommand) Run(s *session) error {
	check, err := s.admin.CheckLedger(s.ctx, admin.Target{Rule: c.Rule, Key: c.Values})
	if err != nil {
		return err
	}
	if check.Skipped > 0 {
		warn(fmt.Sprintf("%d keys were skipped: these rules do not make them, or a part of them is a list, a map or a message", check.Skipped))
	} else if check.Compared == 0 {
		warn(fmt.Sprintf("the ledger has no such quota's keys in the namespace %q: check --namespace and --ledger", s.Namespace))
	}
	err = s.report(check, func() {
		for _, d := range check.Differences {
			sayDifference(d)
		}
		say("Keys compared: %d. Different: %d. Skipped: %d.", check.Compared, len(check.Differences), check.Skipped)
	})
	if err == nil && len(check.Differences) > 0 {
		return errDiffers
	}
	return err
}

func sayDifference(d admin.Difference) {
	subject := d.Rule + quoted(d.Key)
	if d.Method != "" {
		subject += " on " + d.Method
	}
	if !d.PeriodEnd.IsZero() {
		subject += ", until " + d.PeriodEnd.Format(time.RFC3339)
	}
	say("%s", subject)
	if d.StoreUsed != d.LedgerUsed {
		say("  used: %d in Redis, %d in the ledger", d.StoreUsed, d.LedgerUsed)
	}
	if d.StoreOverage != d.LedgerOverage {
		say("  overage: %d in Redis, %d in the ledger", d.StoreOverage, d.LedgerOverage)
	}
	if d.StoreGranted != d.LedgerGranted {
		say("  granted: %d in Redis, %d in the ledger", d.StoreGranted, d.LedgerGranted)
	}
}

type ledgerPruneCommand struct {
	Before date `required:"" help:"Delete the rows that were written, and whose period had ended, by the start of this date in UTC." placeholder:"DATE"`
	Force  bool `help:"Confirm that no invoice needs them any longer."`
}

func (c *ledgerPruneCommand) Run(s *session) error {
	before := c.Before.start(time.UTC)
	if !c.Force {
		return fmt.Errorf("this deletes for good, in every namespace, the rows of periods that had ended by %s: add --force if it should", before.Format(time.RFC3339))
	}
	deleted, err := s.ledger.Prune(s.ctx, before)
	if err != nil {
		return err
	}
	return s.report(map[string]int64{"deleted": deleted}, func() { say("Rows deleted: %d.", deleted) })
}

// needsOnlyLedger is true for the commands that work on PostgreSQL alone.
func needsOnlyLedger(command string) bool {
	return strings.HasPrefix(command, "ledger report") || command == "ledger prune"
}
