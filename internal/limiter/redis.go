package limiter

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/count"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/redislink"
)

// A RedisStore keeps counters in Redis, for all replicas. Concurrent calls share
// round trips. It is safe for concurrent use.
type RedisStore struct {
	link          *redislink.Link
	lua           string
	allowEviction bool
	latest        atomic.Pointer[keyspace]
	skew          atomic.Int64 // how far Redis's clock was last ahead of ours
}

// NewRedisStore returns a store on link. Unless eviction is allowed, calls on a quota fail
// while Redis is seen to evict keys.
func NewRedisStore(link *redislink.Link, allowEviction bool) *RedisStore {
	return &RedisStore{link: link, lua: batchScript(), allowEviction: allowEviction}
}

// Close stops the goroutines of the store's link. It leaves the client open.
func (s *RedisStore) Close() error { return s.link.Close() }

// A call that finds its key latched asks again after a pause.
const firstLatchPause, lastLatchPause = 500 * time.Microsecond, 8 * time.Millisecond

// Apply implements [Store]. On Cluster, keys in different slots are decided apart.
func (s *RedisStore) Apply(ctx context.Context, tx *Transaction) error {
	tx.reached.Store(true)
	if !s.allowEviction && tx.takesFromQuota() {
		if err := s.link.CheckEviction(ctx); err != nil {
			return err
		}
	}
	var giveUp time.Time
	for pause := firstLatchPause; ; {
		keys, err := s.keyspace(ctx)
		if err != nil {
			return notSent(err)
		}
		slotOf := func(op *operation) int { return keys.slot(&op.request) }
		slot := slotOf(&tx.ops[0])
		for i := 1; i < len(tx.ops); i++ {
			if slotOf(&tx.ops[i]) != slot {
				applySplit(ctx, tx, slotOf, s.applyPart)
				return nil
			}
		}
		switch err = keys.send(ctx, tx, slot); {
		case err == nil:
			s.applyLeftOut(ctx, tx)
			return nil
		case errors.Is(err, errLatched):
			if giveUp.IsZero() {
				giveUp = time.Now().Add(s.link.MaxWait())
			}
			if time.Now().After(giveUp) {
				return notSent(fmt.Errorf("%w: %w", ErrOverloaded, err))
			}
			if !retry.Sleep(ctx, pause/2+rand.N(pause)) {
				return notSent(ctx.Err())
			}
			pause = min(2*pause, lastLatchPause)
		case errors.Is(err, errMoved) && s.link.Outdated(ctx, keys.Partitioning):
		case (errors.Is(err, count.ErrCorrupt) || errors.Is(err, errMoved)) && tx.kind != adjusting && len(tx.ops) > 1:
			// Redis changed nothing, and the other keys may be sound.
			applySplit(ctx, tx, func(op *operation) keyhash.ID { return op.id }, s.applyPart)
			return nil
		case errors.Is(err, errMoved):
			return notSent(err)
		default:
			return err
		}
	}
}

func (tx *Transaction) takesFromQuota() bool {
	for i := range tx.ops {
		if op := &tx.ops[i]; tx.kind == taking && !op.rule.Shadow && (op.Most > 0 || op.rule.terms().HasPeriod()) {
			return true
		}
	}
	return false
}

func notSent(err error) error {
	if errors.Is(err, redislink.ErrNotSent) {
		return err
	}
	return fmt.Errorf("%w: %w", redislink.ErrNotSent, err)
}

func (s *RedisStore) applyPart(ctx context.Context, part *Transaction) []operation {
	return part.applyTo(ctx, s)
}

// applyLeftOut applies the shadow rules that need a transaction of their own.
func (s *RedisStore) applyLeftOut(ctx context.Context, tx *Transaction) {
	for i := range tx.ops {
		if op := &tx.ops[i]; op.again {
			op.again = false
			*op = s.applyPart(ctx, &Transaction{kind: tx.kind, ops: []operation{*op}})[0]
		}
	}
}

// send runs the transaction on Redis once. After an error that leaves it in doubt,
// followUp gets the transaction.
func (k *keyspace) send(ctx context.Context, tx *Transaction, slot int) error {
	if err := k.move(ctx, tx); err != nil {
		return err
	}
	tx.err, tx.rewrite = nil, nil
	if err := k.batcher.Do(ctx, tx, redislink.Route{Slot: slot, Weight: len(tx.ops), Urgent: tx.kind == settling}); err != nil {
		if !errors.Is(err, redislink.ErrNotSent) && ctx.Err() == nil {
			tx.expectFollowUp()
		}
		return err
	}
	w := tx.rewrite
	if w == nil {
		return tx.err
	}
	var err error
	select {
	case <-w.done:
		if err = w.err; err == nil {
			return tx.err
		}
		if errors.Is(err, redislink.ErrNotSent) || errors.Is(err, errLatched) || errors.Is(err, errMoved) {
			return err
		}
	case <-ctx.Done():
		err = ctx.Err()
	}
	tx.expectFollowUp()
	go followUp(tx, redislink.Ran)
	return err
}
