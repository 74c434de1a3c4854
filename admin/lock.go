package admin

import (
	"context"

	"github.com/protoguard/protoguard/lock"
)

// A Lock is one key of a lock, at one moment.
type Lock struct {
	Name string
	// Permits is how many may hold it at once, with any override. It is unknown and zero where
	// PermitsFrom, an expression, gives each call its own.
	Permits     int
	PermitsFrom string
	lock.State
}

// Lock returns who holds a lock and who waits for it, and changes nothing. With
// for_each, the key's last value is one element of the list.
func (a *Admin) Lock(ctx context.Context, t Target) (Lock, error) {
	matches, err := a.findLocks(t)
	if err != nil {
		return Lock{}, err
	}
	// All methods share the lock, so any that can read the values will do.
	for _, m := range matches {
		var key string
		if key, err = m.rule.KeyFromText(t.Key...); err != nil {
			continue
		}
		locker, err := storeOf(a.backend().Lockers, &m.rule.Rule)
		if err != nil {
			return Lock{}, err
		}
		state, err := locker.Inspect(ctx, m.rule.Name, key)
		if err != nil {
			return Lock{}, unavailable(err)
		}
		l := Lock{Name: m.rule.Name, Permits: m.rule.Permits, PermitsFrom: oneLine(m.rule.PermitsFrom), State: state}
		inForce, err := a.readOverrides(ctx)
		if permits, overridden := inForce.table.For(m.plan.FullMethod, l.Name).Permits(l.Name, key); overridden {
			l.Permits, l.PermitsFrom = permits, ""
		}
		return l, err
	}
	return Lock{}, fail(ErrInvalid, "the key of %q: %w", matches[0].rule.Name, err)
}
