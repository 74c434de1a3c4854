package redislink

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"

	"github.com/protoguard/protoguard/internal/ground/retry"
)

//go:embed partitions.lua
var partitionsLua string

const (
	partitionsPoll = time.Second
	maxJoinWait    = 5 * time.Second
	// A link reads the record again before it uses an older reading. So it
	// learns of a move while the previous keys are still fenced.
	maxReadingAge = fenceLife / 2
)

// partitions keeps a link's reading of the namespace's record.
type partitions struct {
	procedure, mover *Procedure
	keys             []string
	latest           atomic.Pointer[reading]
	refreshing       singleflight.Group
	serving          atomic.Bool
	poll             sync.Once
	unsearchable     throttle
}

// A reading is one reply about the record.
type reading struct {
	*Partitioning
	mismatch     error // why this link must not use the namespace
	record, mark string
	redisTime    time.Time
	asked        time.Duration // since epoch
}

// A mismatchError says that a link and its namespace disagree on the partitions, or may.
// Like [ErrUnsupported], it allows no fallback.
type mismatchError struct{ error }

func (e *mismatchError) Unwrap() error { return e.error }

// Is matches [ErrUnsupported].
func (e *mismatchError) Is(target error) bool { return target == ErrUnsupported }

// partitionKeys returns those of the record and of the mark.
func (s *shared) partitionKeys() []string {
	return []string{s.SettingKey("partitions"), s.SettingKey("seen")}
}

// SettingKey returns the key of something that a namespace has once. All lie in one slot.
func (s *shared) SettingKey(name string) string {
	// The kind and the tag are the ones that earlier releases gave the mark, so an ACL that fits them allows all.
	return s.Prefix("o1", name) + "{" + s.opts.Namespace + ":o1:overrides}"
}

func (l *Link) openPartitions() {
	l.partitions.keys = l.partitionKeys()
	l.partitions.procedure, l.partitions.mover = l.NewProcedure(partitionsLua), l.NewProcedure(moveLua)
	if l.opts.Partitions > 0 {
		l.serve()
	}
}

// Join makes the link a server's. If it is set to use partitions, Join waits briefly
// for the record, and fails if that disagrees. Otherwise the calls find out.
func (s *shared) Join() error {
	if s.serve(); s.opts.Partitions == 0 {
		return nil
	}
	ctx, cancel := s.Briefly()
	defer cancel()
	_, err := s.Partitioning(ctx)
	if mismatch, ok := errors.AsType[*mismatchError](err); ok {
		return mismatch
	}
	return nil
}

// serve marks the namespace as in use, and watches its record, until the link closes.
func (s *shared) serve() {
	s.partitions.poll.Do(func() {
		s.partitions.serving.Store(true)
		s.goroutines.Go(func() {
			for again := true; again; again = retry.Sleep(s.life, partitionsPoll) {
				_, _ = s.refresh(s.life) // the link logs an outage
			}
		})
	})
}

// unpartitioned stands in for a record that cannot be read. There is only one, since
// a store keeps a batcher for each Partitioning.
var unpartitioned = &Partitioning{}

// Partitioning returns where keys are now. It includes [Link.Await], and fails as a call would.
func (s *shared) Partitioning(ctx context.Context) (*Partitioning, error) {
	last := s.partitions.latest.Load()
	// No move begins beside a server that would not follow, so its reading does not age.
	if last != nil && (s.partitions.serving.Load() && !s.opts.RecordedPartitions || sinceEpoch()-last.asked <= maxReadingAge) {
		return last.Partitioning, last.mismatch
	}
	if err := s.Await(ctx); err != nil {
		return nil, err
	}
	r, err := s.refresh(ctx)
	if err == nil {
		return r.Partitioning, r.mismatch
	}
	// The record's master may be the only one that is down, and most namespaces have no record.
	goesOn, busy := s.opts.Partitions == 0 && !s.opts.RecordedPartitions && ctx.Err() == nil, errors.Is(err, ErrOverloaded)
	switch {
	case goesOn && last != nil:
		if busy || redis.IsPermissionError(err) { // or every call would ask again
			kept := *last
			kept.asked = sinceEpoch()
			s.partitions.latest.CompareAndSwap(last, &kept)
		}
		return last.Partitioning, last.mismatch
	case goesOn && redis.IsPermissionError(err): // an ACL may allow only the keys of calls
		s.partitions.latest.CompareAndSwap(nil, &reading{Partitioning: unpartitioned, asked: sinceEpoch()})
		return unpartitioned, nil
	case goesOn && s.Clustered() && !busy:
		return unpartitioned, nil
	default:
		return nil, asNotSent(err)
	}
}

// Outdated reads the record, and reports whether p is no longer in force. Ask it
// when a key holds something unreadable, which may be a fence.
func (s *shared) Outdated(ctx context.Context, p *Partitioning) bool {
	r, err := s.readPartitions(ctx)
	return err == nil && (r.mismatch != nil || r.changed != p.changed)
}

// refresh is readPartitions for many callers at once.
func (s *shared) refresh(ctx context.Context) (*reading, error) {
	outcome := s.partitions.refreshing.DoChan("", func() (any, error) { return s.readPartitions(s.life) })
	select {
	case done := <-outcome:
		return done.Val.(*reading), done.Err // as returned above
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(queueTimeouts * s.opts.Timeout): // the search of a new namespace has no bound of its own
		return nil, errQueueTime
	}
}

// readPartitions reads the record, and writes it if this link is a namespace's first.
func (s *shared) readPartitions(ctx context.Context) (*reading, error) {
	known, role := "", ""
	if last := s.partitions.latest.Load(); last != nil {
		known = last.record
	}
	// A follower marks only a namespace whose record is settled, or it would seem to have used it without partitions.
	if s.partitions.serving.Load() && !s.opts.RecordedPartitions {
		role = strconv.Itoa(s.opts.Partitions)
	} else if s.partitions.serving.Load() && (known != "" || s.opts.Partitions == 0) {
		role = "follows"
	}
	r, err := s.runPartitions(ctx, false, "read", known, role)
	if err != nil || r.record != "" || s.opts.Partitions == 0 {
		return r, err
	}
	partitions := s.opts.Partitions
	used, ofKeys, err := s.partitionsOfKeys(ctx)
	if used {
		partitions = ofKeys
	}
	if unsearchable := errors.Is(err, ErrUnsearchable); err != nil && (r.mark == "" || !unsearchable) {
		if unsearchable && s.partitions.unsearchable.due() {
			s.opts.Logger.Error("protoguard: calls that need Redis are refused", "error", err)
		}
		return nil, err
	}
	return s.runPartitions(ctx, true, "create", strconv.Itoa(partitions), strconv.Itoa(ofKeys))
}

// runPartitions runs an operation of partitions.lua, and adopts the record in its reply.
func (s *shared) runPartitions(ctx context.Context, writes bool, args ...string) (*reading, error) {
	asked := sinceEpoch()
	reply, err := s.partitions.procedure.Run(ctx, Call{Keys: s.partitions.keys, Args: args, Durable: writes, Urgent: true})
	if err != nil {
		return nil, err
	}
	if len(reply) != 3 {
		return nil, errMalformed
	}
	now, _ := strconv.ParseInt(reply[2], 10, 64)
	r := &reading{record: reply[0], mark: reply[1], redisTime: time.UnixMicro(now), asked: asked}
	if r.record == "" && s.opts.Partitions > 0 { // about to be created
		r.Partitioning = &Partitioning{}
		return r, nil
	}
	s.adopt(r)
	return r, nil
}

func (s *shared) adopt(r *reading) {
	last := s.partitions.latest.Load()
	defer s.partitions.latest.Store(r)
	if last != nil && last.record == r.record {
		r.Partitioning, r.mismatch = last.Partitioning, last.mismatch
		return
	}
	p, err := parsePartitioning(r.record)
	if err == nil && p.Partitions != s.opts.Partitions && !s.opts.RecordedPartitions {
		err = fmt.Errorf("it has %d, and this process is set to %d; set the same number, or see `protoguard partitions --help` to change it",
			p.Partitions, s.opts.Partitions)
	}
	if r.Partitioning = p; err != nil {
		r.mismatch = notSent(&mismatchError{fmt.Errorf("the partitions of the namespace %q do not match: %w", s.Namespace(), err)})
		s.opts.Logger.Error("protoguard: calls that need Redis are refused", "error", r.mismatch)
	} else if last != nil {
		s.opts.Logger.Info("protoguard: the partitions have changed", "partitions", p.Partitions, "moving", p.Move != nil)
	}
}

// asNotSent is for the failure of a step that comes before a call.
func asNotSent(err error) error {
	if errors.Is(err, ErrNotSent) {
		return err
	}
	return notSent(err)
}
