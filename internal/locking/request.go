package locking

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

const (
	defaultLease = 10 * time.Second
	minLease     = 10 * time.Millisecond
	maxLease     = 3660 * 24 * time.Hour
	maxNameBytes = 256
	maxKeys      = 1024
	maxPermits   = 1<<31 - 1
)

// A Request is a lock.Request, and what only the engine needs.
type Request struct {
	Name string
	Keys []string
	// Labels, if set, has one entry for each key, by which [TokenFor] finds it.
	// It serves callers whose keys are encoded; the default is the key itself.
	Labels      []string
	Permits     int
	Wait, Lease time.Duration
	// Cutoff, if set, ends the wait sooner.
	Cutoff time.Time
	// Optional lets the work go on if the lease is lost. Release still reports that.
	Optional bool
}

// Validate returns an [ErrInvalid] or nil.
func (r Request) Validate() error {
	if err := validateName(r.Name); err != nil {
		return err
	}
	var problem string
	switch {
	case len(r.Keys) > maxKeys:
		problem = fmt.Sprintf("%d Keys are more than the limit of %d", len(r.Keys), maxKeys)
	case len(r.Labels) > 0 && len(r.Labels) != len(r.Keys):
		problem = fmt.Sprintf("%d Labels do not match %d Keys", len(r.Labels), len(r.Keys))
	case r.Permits < 0 || r.Permits > maxPermits:
		problem = fmt.Sprintf("Permits is %d, outside 1 to %d", r.Permits, maxPermits)
	case r.Wait < 0:
		problem = fmt.Sprintf("Wait is negative: %v", r.Wait)
	case r.Lease != 0 && (r.Lease < minLease || r.Lease > maxLease):
		problem = fmt.Sprintf("Lease is %v, outside %v to 3660 days", r.Lease, minLease)
	default:
		return nil
	}
	return fmt.Errorf("%w: %q: %s", ErrInvalid, r.Name, problem)
}

func validateName(name string) error {
	switch {
	case name == "":
		return fmt.Errorf("%w: Name is empty", ErrInvalid)
	case len(name) > maxNameBytes:
		return fmt.Errorf("%w: Name has %d bytes, more than the limit of %d", ErrInvalid, len(name), maxNameBytes)
	case strings.TrimSpace(name) != name:
		return fmt.Errorf("%w: Name %q begins or ends with a space", ErrInvalid, name)
	}
	return nil
}

// A target is one key of a request.
type target struct{ hash, label string }

// targets returns the keys in the order in which every process takes them. The
// order is part of the stored format: two versions that differed would deadlock.
func (r Request) targets() []target {
	keys, labels := r.Keys, r.Labels
	if len(keys) == 0 {
		keys = []string{""}
	}
	if len(labels) == 0 {
		labels = keys
	}
	targets := make([]target, len(keys))
	for i, key := range keys {
		targets[i] = target{hash: hashKey(key), label: labels[i]}
	}
	slices.SortFunc(targets, func(a, b target) int { return cmp.Compare(a.hash, b.hash) })
	return targets
}

func hashKey(key string) string { return keyhash.Sum(key).String() }

// IDOf returns what a store calls one key of a lock.
func IDOf(name, key string) ID { return ID{Name: name, Hash: hashKey(key)} }
