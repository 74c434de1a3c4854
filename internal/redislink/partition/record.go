package partition

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"

	"github.com/protoguard/protoguard/internal/ground/drain"
	"github.com/protoguard/protoguard/internal/ground/retry"
	"github.com/protoguard/protoguard/internal/redislink/deployment"
	"github.com/protoguard/protoguard/internal/redislink/failure"
)

//go:embed record.lua
var recordLua string

const (
	pollInterval = time.Second
	// A link reads the record again before it uses an older reading. So it
	// learns of a move while the previous keys are still fenced.
	maxReadingAge = fenceLife / 2
)

// A Script runs Lua as a link's procedure. With durable, it waits for the replicas.
type Script func(ctx context.Context, durable bool, keys []string, args ...string) ([]string, error)

// Config is what a [Record] takes from its link.
type Config struct {
	Redis *deployment.Deployment
	// Partitions is the number that the process is set to. With Follow it takes the recorded one instead.
	Partitions int
	Follow     bool
	Logger     *slog.Logger

	Life       context.Context // ends when the link closes
	Goroutines *drain.Group
	MaxWait    time.Duration               // of a call, for its turn
	Await      func(context.Context) error // returns once the topology is known
	NewScript  func(lua string) Script
}

// A Record follows what Redis has recorded of a namespace's partitions.
type Record struct {
	link          Config
	script, mover Script
	keys          []string
	latest        atomic.Pointer[reading]
	refreshing    singleflight.Group
	serving       atomic.Bool
	lastComplaint atomic.Int64 // of a namespace that cannot be searched, in Unix minutes
}

// NewRecord returns a Record that has read nothing yet.
func NewRecord(c Config) *Record {
	return &Record{link: c, script: c.NewScript(recordLua), mover: c.NewScript(moveLua), keys: recordKeys(c.Redis.Namespace)}
}

// recordKeys returns the keys of the record, and of the mark that servers leave.
func recordKeys(n deployment.Namespace) []string {
	return []string{n.SettingKey("partitions"), n.SettingKey("seen")}
}

// A reading is one reply about the record.
type reading struct {
	*Partitioning
	mismatch         error // why this link must not use the namespace
	record, mark     string
	asked, redisTime time.Time
}

// A mismatchError says that a link and its namespace disagree on the partitions, or may.
// It matches [failure.ErrUnsupported], so it allows no fallback.
type mismatchError struct{ error }

func (e *mismatchError) Unwrap() error { return e.error }

// Is matches [failure.ErrUnsupported].
func (e *mismatchError) Is(target error) bool { return target == failure.ErrUnsupported }

// Mismatch returns the part of err that says that the process and its namespace disagree on the partitions, or nil.
func Mismatch(err error) error {
	if mismatch, ok := errors.AsType[*mismatchError](err); ok {
		return mismatch
	}
	return nil
}

// Serve marks the namespace as in use, and polls its record, until the link closes.
func (rec *Record) Serve() {
	if rec.serving.Swap(true) {
		return
	}
	rec.link.Goroutines.Go(func() {
		for again := true; again; again = retry.Sleep(rec.link.Life, pollInterval) {
			_, _ = rec.refresh(rec.link.Life) // the link logs an outage
		}
	})
}

// unpartitioned stands in for a record that cannot be read. There is only one, since
// a store keeps a batcher for each Partitioning.
var unpartitioned = &Partitioning{}

// Partitioning returns where keys are now. It waits for the topology, and fails as a call would.
func (rec *Record) Partitioning(ctx context.Context) (*Partitioning, error) {
	last := rec.latest.Load()
	// A server with a fixed number keeps any move from beginning, so its reading stays true.
	if last != nil && (rec.serving.Load() && !rec.link.Follow || time.Since(last.asked) <= maxReadingAge) {
		return last.Partitioning, last.mismatch
	}
	if err := rec.link.Await(ctx); err != nil {
		return nil, err
	}
	r, err := rec.refresh(ctx)
	if err == nil {
		return r.Partitioning, r.mismatch
	}
	// The record's master may be the only one that is down, and most namespaces have no record.
	goesOn, busy := rec.link.Partitions == 0 && !rec.link.Follow && ctx.Err() == nil, errors.Is(err, failure.ErrOverloaded)
	switch {
	case goesOn && last != nil:
		if busy || redis.IsPermissionError(err) { // or every call would ask again
			kept := *last
			kept.asked = time.Now()
			rec.latest.CompareAndSwap(last, &kept)
		}
		return last.Partitioning, last.mismatch
	case goesOn && redis.IsPermissionError(err): // an ACL may allow only the keys of calls
		rec.latest.CompareAndSwap(nil, &reading{Partitioning: unpartitioned, asked: time.Now()})
		return unpartitioned, nil
	case goesOn && rec.link.Redis.Clustered() && !busy:
		return unpartitioned, nil
	default:
		return nil, failure.NotSent(err)
	}
}

// Outdated reads the record, and reports whether p is no longer in force. Ask it
// when a key holds something unreadable, which may be a fence.
func (rec *Record) Outdated(ctx context.Context, p *Partitioning) bool {
	r, err := rec.read(ctx)
	return err == nil && (r.mismatch != nil || r.changed != p.changed)
}

// refresh is read for many callers at once.
func (rec *Record) refresh(ctx context.Context) (*reading, error) {
	outcome := rec.refreshing.DoChan("", func() (any, error) { return rec.read(rec.link.Life) })
	select {
	case done := <-outcome:
		return done.Val.(*reading), done.Err // as returned above
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(rec.link.MaxWait): // the search of a new namespace has no bound of its own
		return nil, failure.Overloaded("the namespace's record of partitions was not read in time")
	}
}

// read reads the record, and writes it if this link is a namespace's first.
func (rec *Record) read(ctx context.Context) (*reading, error) {
	known, role := "", ""
	if last := rec.latest.Load(); last != nil {
		known = last.record
	}
	// A follower marks only a namespace whose record is settled, or it would seem to have used it without partitions.
	if rec.serving.Load() && !rec.link.Follow {
		role = strconv.Itoa(rec.link.Partitions)
	} else if rec.serving.Load() && (known != "" || rec.link.Partitions == 0) {
		role = "follows"
	}
	r, err := rec.run(ctx, false, "read", known, role)
	if err != nil || r.record != "" || rec.link.Partitions == 0 {
		return r, err
	}
	partitions := rec.link.Partitions
	used, ofKeys, err := partitionsOfKeys(ctx, rec.link.Redis)
	if used {
		partitions = ofKeys
	}
	if unsearchable := errors.Is(err, ErrUnsearchable); err != nil && (r.mark == "" || !unsearchable) {
		if unsearchable && rec.mayComplain() {
			rec.link.Logger.Error("protoguard: calls that need Redis are refused", "error", err)
		}
		return nil, err
	}
	return rec.run(ctx, true, "create", strconv.Itoa(partitions), strconv.Itoa(ofKeys))
}

// mayComplain is true once a minute.
func (rec *Record) mayComplain() bool {
	minute := time.Now().Unix() / 60
	return rec.lastComplaint.Swap(minute) != minute
}

// run runs an operation of record.lua, and adopts the record in its reply.
func (rec *Record) run(ctx context.Context, writes bool, args ...string) (*reading, error) {
	asked := time.Now()
	reply, err := rec.script(ctx, writes, rec.keys, args...)
	if err != nil {
		return nil, err
	}
	if len(reply) != 3 {
		return nil, errors.New("malformed reply from Redis")
	}
	now, _ := strconv.ParseInt(reply[2], 10, 64)
	r := &reading{record: reply[0], mark: reply[1], redisTime: time.UnixMicro(now), asked: asked}
	if r.record == "" && rec.link.Partitions > 0 { // about to be created
		r.Partitioning = &Partitioning{}
		return r, nil
	}
	rec.adopt(r)
	return r, nil
}

func (rec *Record) adopt(r *reading) {
	last := rec.latest.Load()
	defer rec.latest.Store(r)
	if last != nil && last.record == r.record {
		r.Partitioning, r.mismatch = last.Partitioning, last.mismatch
		return
	}
	p, err := parsePartitioning(r.record)
	if err == nil && p.Partitions != rec.link.Partitions && !rec.link.Follow {
		err = fmt.Errorf("it has %d, and this process is set to %d; set the same number, or see `protoguard partitions --help` to change it",
			p.Partitions, rec.link.Partitions)
	}
	if r.Partitioning = p; err != nil {
		r.mismatch = failure.NotSent(&mismatchError{fmt.Errorf("the partitions of the namespace %q do not match: %w", rec.link.Redis.Namespace.Name(), err)})
		rec.link.Logger.Error("protoguard: calls that need Redis are refused", "error", r.mismatch)
	} else if last != nil {
		rec.link.Logger.Info("protoguard: the partitions have changed", "partitions", p.Partitions, "moving", p.Move != nil)
	}
}
