package locking

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/redislink"
)

// One script takes or frees at most this many keys, since Redis serves nobody else meanwhile.
const maxKeysTogether = 128

// A Series takes the keys of one or more requests, in the order that every
// process keeps. In Redis, the script that grants a key goes on to the next ones,
// and stops at the first that is not free. So it holds what a call that asked for
// each in turn would hold, and never waits for a key while it has a later one.
type Series struct {
	locker   *Locker
	requests []sortedRequest // those that have no lease yet
	claims   []Claim         // their distinct keys that are still to be taken, without owners
	ahead    lookahead       // the first of those keys may be taken before their turn
}

// A lookahead is one try to take several keys in the script of another call.
type lookahead struct {
	sequel *redislink.Sequel // until its result is collected
	sent   time.Time
	claims []Claim // what the sequel asked for, and after collect what it got
	tokens []int64 // of claims
}

type sortedRequest struct {
	name     string
	wait     time.Duration
	cutoff   time.Time
	targets  []target
	optional bool
}

// NewSeries returns an empty Series.
func (l *Locker) NewSeries() *Series { return &Series{locker: l} }

// Add appends a request, unless it is invalid. No two may have the same name.
func (s *Series) Add(req Request) error {
	if err := req.Validate(); err != nil {
		return err
	}
	claim := Claim{ID: ID{Name: req.Name}, Permits: cmp.Or(req.Permits, 1), Lease: cmp.Or(req.Lease, defaultLease)}
	claim.QueueLease = min(claim.Lease, maxQueueLease)
	targets := req.targets()
	for _, t := range targets {
		if t.hash != claim.Hash {
			claim.Hash = t.hash
			s.claims = append(s.claims, claim)
		}
	}
	s.requests = append(s.requests, sortedRequest{name: req.Name, wait: req.Wait, cutoff: req.Cutoff, targets: targets, optional: req.Optional})
	return nil
}

// Next is [Locker.Acquire] for the next request.
func (s *Series) Next(ctx context.Context) (*Lease, error) {
	l, req := s.locker, s.requests[0]
	s.requests = s.requests[1:]
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if !l.leases.Enter() {
		return nil, errClosed
	}
	held := newLease(ctx, l, req.name)
	held.optional = req.optional
	if l.leases.Track(held); l.leases.Closed() {
		held.cancel(errClosing)
	}
	if err := held.acquire(req, s); err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return held, nil
}

// take takes the next key. After an error too, the attempt says what the store may have.
func (s *Series) take(ctx context.Context, deadline time.Time) (*attempt, error) {
	a := &attempt{locker: s.locker, series: s, claim: s.claims[0], deadline: deadline}
	s.claims = s.claims[1:]
	// A grant that is half spent is given back with those behind it, and asked for again.
	if s.collect(); len(s.ahead.claims) == 0 || time.Since(s.ahead.sent) > a.claim.Lease/2 {
		s.Close()
		return a, a.run(ctx)
	}
	a.claim = s.ahead.claims[0]
	a.standing = standing{place: Place{Status: Held, Token: s.ahead.tokens[0]}, sent: s.ahead.sent, term: a.claim.Lease, stored: true}
	s.ahead.claims, s.ahead.tokens = s.ahead.claims[1:], s.ahead.tokens[1:]
	return a, nil
}

// acquire is the store's Acquire for the key that take is at.
func (s *Series) acquire(ctx context.Context, c Claim) (Place, error) {
	if then := s.Sequel(); then != nil {
		return s.locker.redis.acquire(ctx, c, then)
	}
	return s.locker.store.Acquire(ctx, c)
}

// Sequel returns nil, or a call that takes the next keys if they are free.
func (s *Series) Sequel() *redislink.Sequel {
	s.Close() // any keys taken ahead would be held while the call waits for an earlier one
	store := s.locker.redis
	if store == nil || len(s.claims) == 0 {
		return nil
	}
	claims := slices.Clone(s.claims[:min(len(s.claims), maxKeysTogether)])
	for i := range claims {
		claims[i].Owner = s.locker.newOwner(false)
	}
	s.ahead = lookahead{sequel: store.taking(claims), sent: time.Now(), claims: claims}
	s.ahead.sequel.Undo = func() *redislink.Sequel { return store.releasing(claims) }
	return s.ahead.sequel
}

// collect reads what became of the sequel.
func (s *Series) collect() {
	if s.ahead.sequel == nil {
		return
	}
	tokens, err := tokensFrom(s.ahead.sequel.Result())
	switch {
	case err == nil, errors.Is(err, redislink.ErrNotSent):
	case errors.Is(err, redislink.ErrScript): // one key is damaged, and taking it alone will report that
		s.locker.release(s.ahead.claims)
	default:
		s.locker.releaseLater(s.ahead.claims...)
	}
	s.ahead = lookahead{sent: s.ahead.sent, claims: s.ahead.claims[:len(tokens)], tokens: tokens}
}

// Close frees the keys that were taken ahead, and that no lease has yet.
func (s *Series) Close() {
	if s.collect(); len(s.ahead.claims) > 0 {
		s.locker.release(s.ahead.claims)
		s.ahead = lookahead{}
	}
}
