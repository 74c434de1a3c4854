package policy

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/expr"
	protoguardv1 "github.com/protoguard/protoguard/proto/protoguard/v1"
)

// Lock is a compiled protoguard.v1.Lock, with its defaults filled in.
type Lock struct {
	Rule
	// Permits is zero where PermitsFrom, the expression's text, is set.
	Permits     int
	PermitsFrom string
	// Wait is zero only for "0s": do not wait.
	Wait  time.Duration
	Lease time.Duration
	// SparesDeadline says that a call waits for at most half of the time that it has left.
	SparesDeadline bool
	// OnStoreError is never UNSPECIFIED.
	OnStoreError protoguardv1.OnStoreError

	// ForEach says that the key's last part is a list.
	ForEach     bool
	permitsFrom *expr.Expression
}

// compareLocks is the one order of all locks. A lock without a key is a pool that all callers
// share, so a call must not sit in it while it waits behind its own tenant's calls.
func compareLocks(a, b *Lock) int {
	keyed := func(l *Lock) int { return min(len(l.KeySource), 1) }
	return cmp.Or(keyed(b)-keyed(a), cmp.Compare(a.Name, b.Name))
}

// Optional reports whether calls go on without the lock's store.
func (l *Lock) Optional() bool {
	return l.OnStoreError != protoguardv1.OnStoreError_ON_STORE_ERROR_REFUSE
}

// Resolve returns the lock's permits for the call, from 0 to 2^31-1.
func (l *Lock) Resolve(call expr.Call) (permits int, err error) {
	if l.permitsFrom == nil {
		return l.Permits, nil
	}
	n, err := l.permitsFrom.Units(call)
	return int(min(n, math.MaxInt32)), err
}

// LabelledKeys returns the distinct keys to lock, sorted; there are none if
// for_each gives an empty list. The labels are the element of for_each behind each
// key: a string as it is, an integer or enum in decimal, anything else as a digest
// in hexadecimal. Without for_each, labels is nil.
func (l *Lock) LabelledKeys(call expr.Call) (keys, labels []string, err error) {
	if !l.ForEach {
		key, err := l.key.Build(call)
		if err != nil {
			return nil, nil, err
		}
		return []string{key}, nil, nil
	}
	labelled, err := l.key.BuildEach(call)
	keys = slices.Sorted(maps.Keys(labelled))
	for _, key := range keys {
		labels = append(labels, labelled[key])
	}
	return keys, labels, err
}
