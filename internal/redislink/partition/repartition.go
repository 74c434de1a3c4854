package partition

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/redislink/deployment"
)

// ErrConflict marks a change of the partitions that the namespace's state forbids.
var ErrConflict = errors.New("the partitions cannot change now")

func conflict(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrConflict, fmt.Sprintf(format, args...))
}

func tooSoon(news string, wait time.Duration) error {
	return conflict("servers may still be learning %s; try again in %v", news, wait.Truncate(time.Second)+time.Second)
}

// ReadPartitioning returns the record as it is now.
func (rec *Record) ReadPartitioning(ctx context.Context) (*Partitioning, error) {
	return partitioningOf(rec.read(ctx))
}

func partitioningOf(r *reading, err error) (*Partitioning, error) {
	if err != nil {
		return nil, err
	}
	return r.Partitioning, r.mismatch
}

// BeginMove changes the number of partitions. It first listens, for a few polls, for a
// server that would not follow. It does nothing if the namespace has that number.
func (rec *Record) BeginMove(ctx context.Context, partitions int) (*Partitioning, error) {
	r, err := rec.run(ctx, false, "unmark")
	switch p, err := partitioningOf(r, err); {
	case err != nil, r.record != "" && p.Partitions == partitions, r.record == "" && partitions == 0:
		return p, err
	case p.Move != nil:
		return nil, conflict("the move from %d to %d is not finished", p.Move.From, p.Partitions)
	case p.before != nil && *p.before == partitions:
		// A process that still saw the last move would take the new keys for previous ones, and drop them.
		if wait := time.UnixMicro(p.changed).Add(fenceLife).Sub(r.redisTime); wait > 0 {
			return nil, tooSoon("that the last move is finished", wait)
		}
	}
	if !retry.Sleep(ctx, 3*pollInterval) {
		return nil, ctx.Err()
	}
	moved, err := rec.run(ctx, true, "move", r.record, strconv.Itoa(partitions), strconv.Itoa(r.Partitions))
	switch {
	case err != nil:
		return nil, err
	case moved.record == r.record:
		return nil, conflict("a running server would not follow; each needs WithRecordedPartitions, and PTTL in its ACL")
	case moved.Partitioning == nil || moved.Partitions != partitions:
		return nil, conflict("someone else has just changed them")
	}
	return moved.Partitioning, nil
}

// FinishMove ends the move for every kind and name that has no previous keys left, or with
// force deletes those keys. It returns how many such keys each of the others has.
func (rec *Record) FinishMove(ctx context.Context, force bool) (_ *Partitioning, left map[string]int, _ error) {
	r, err := rec.read(ctx)
	p, err := partitioningOf(r, err)
	if err != nil || p.Move == nil {
		return p, nil, err
	}
	// The second is for fences on a master whose clock is behind.
	if wait := p.Move.Began.Add(fenceLife + time.Second).Sub(r.redisTime); wait > 0 {
		return nil, nil, tooSoon("of the move", wait)
	}
	if force {
		err = rec.deleteUnmoved(ctx, p.Move)
	} else {
		left = map[string]int{}
		err = rec.scanUnmoved(ctx, p.Move, func(key string) { left[familyOf(key)]++ })
	}
	if err != nil {
		return nil, nil, err
	}
	rest := fmt.Sprintf("%d %d", p.Partitions, p.Move.From)
	if len(left) > 0 {
		rest += fmt.Sprintf(" %d %s", p.Move.Began.UnixMicro(), strings.Join(slices.Sorted(maps.Keys(left)), " "))
	}
	p, err = partitioningOf(rec.run(ctx, true, "replace", r.record, rest))
	return p, left, err
}

// scanUnmoved visits the keys that have yet to move. Nobody makes new ones, so a scan finds them all.
func (rec *Record) scanUnmoved(ctx context.Context, m *Move, visit func(key string)) error {
	return rec.link.Redis.Scan(ctx, string(rec.link.Redis.Namespace)+":[ril]1:*:*", allPages, func(key string) {
		if partitionsOf(key) == m.From && m.covers(key) {
			visit(key)
		}
	})
}

// deleteUnmoved leaves no key that a move back would keep in place of its successor.
func (rec *Record) deleteUnmoved(ctx context.Context, m *Move) error {
	var firstErr error
	pipe := rec.link.Redis.Client.Pipeline()
	flush := func() {
		_, err := pipe.Exec(ctx)
		firstErr = cmp.Or(firstErr, err)
	}
	err := rec.scanUnmoved(ctx, m, func(key string) {
		if pipe.Del(ctx, key); pipe.Len() == deployment.ScanPageSize {
			flush()
		}
	})
	flush()
	return cmp.Or(err, firstErr)
}
