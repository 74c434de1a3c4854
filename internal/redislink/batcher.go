package redislink

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/protoguard/protoguard/internal/ground/retry"
)

// A Program is a script that serves many operations in one run.
type Program[Op any] struct {
	// Lua defines run(now), as receipt.lua describes. KEYS[1] and ARGV[1] are taken.
	Lua string
	// Encode appends the script's keys and arguments.
	Encode func(ops []Op, keys []string, args []any) ([]string, []any)
	// Decode writes the reply into the operations.
	Decode func(ops []Op, reply string) error
	// Late, if set, gets an operation that ran although its caller got an error.
	Late func(op Op, fate Fate)
	// Resolve has the link find out the fate of an operation whose reply is lost. Late then
	// gets every operation that was sent and failed, unless its error is an [ErrNotSent].
	Resolve bool
}

// A Route says where an operation goes and what it weighs.
type Route struct {
	Slot int
	// Weight bounds a script's length. One small key weighs 1.
	Weight int
	// Bytes is the size of any value that travels, there or back.
	Bytes int
	// Durable asks for acknowledgement by the configured number of replicas.
	Durable bool
	// Urgent goes before new work. It is for keeping or ending what a call holds,
	// which overload must not cost it.
	Urgent bool
}

// A Batcher sends whatever operations are waiting in one round trip. It has no
// timer: a lone operation leaves at once.
type Batcher[Op any] struct {
	link    *Link
	program *program
}

// A program is a Program without its type, so that all can share a lane.
type program struct {
	*script
	encode  func(c *command, keys []string, args []any) ([]string, []any)
	late    func(j *job, fate Fate)
	resolve bool
}

// NewBatcher returns a Batcher that lives as long as the link.
func NewBatcher[Op any](link *Link, p Program[Op]) *Batcher[Op] {
	decode := p.Decode // so that each command captures no more of p
	encode := func(c *command, keys []string, args []any) ([]string, []any) {
		ops := make([]Op, len(c.jobs))
		for i, j := range c.jobs {
			ops[i] = j.op.(Op) // only Do makes this program's jobs
		}
		c.decode = func(reply string) error { return decode(ops, reply) }
		return p.Encode(ops, keys, args)
	}
	late := func(j *job, fate Fate) {
		if p.Late != nil {
			p.Late(j.op.(Op), fate)
		}
	}
	life := receiptLife
	if p.Resolve {
		life = longReceiptLife
	}
	return &Batcher[Op]{link: link, program: &program{script: newScript(p.Lua, life), encode: encode, late: late, resolve: p.Resolve}}
}

// Do runs op. After an error op may still be written to, so the caller must leave
// it alone. The route's slot needs [Link.Await].
func (b *Batcher[Op]) Do(ctx context.Context, op Op, route Route) error {
	return b.link.do(ctx, b.program, op, route)
}

// A job is one operation on its way through a lane.
type job struct {
	Route
	program         *program // nil in a job that only waits for the topology
	op              any
	queued, expires time.Duration // since epoch
	requeued        bool
	decided         atomic.Bool // by the first of: the reply, the watchdog, the caller leaving
	done            chan error
}

var jobs = sync.Pool{New: func() any { return &job{done: make(chan error, 1)} }}

// finish reports whether the caller was still there.
func (j *job) finish(err error) bool {
	if !j.decided.CompareAndSwap(false, true) {
		return false
	}
	j.done <- err
	return true
}

// epoch lets the hot path read the monotonic clock alone.
var epoch = time.Now()

func sinceEpoch() time.Duration { return time.Since(epoch) }

// How long a caller pauses before it asks a migrating slot again.
const firstPause, lastPause = 2 * time.Millisecond, 50 * time.Millisecond

// MaxWait is the longest that a call waits for its turn.
func (l *Link) MaxWait() time.Duration { return queueTimeouts * l.opts.Timeout }

func (l *Link) do(ctx context.Context, p *program, op any, route Route) error {
	if err := ctx.Err(); err != nil {
		return notSent(err)
	}
	now := sinceEpoch()
	maxWait := l.MaxWait()
	if deadline, ok := ctx.Deadline(); ok { // early enough for the caller to hear why
		left := deadline.Sub(epoch) - now
		maxWait = min(maxWait, left-left/10-l.tick())
	}
	expires := now + maxWait

	for pause := firstPause; ; pause = min(2*pause, lastPause) {
		j := jobs.Get().(*job) // the pool holds nothing else
		j.Route, j.program, j.op, j.queued, j.expires, j.requeued = route, p, op, now, expires, false
		j.decided.Store(false)
		err := l.lanes[l.slotNodes[route.Slot].Load()].run(ctx, j)
		if err == nil { // otherwise a sender may still hold the job
			j.op = nil
			jobs.Put(j)
			return nil
		}
		// Waiting here keeps a slot's trouble out of the lane.
		if !errors.Is(err, errMigrating) || sinceEpoch()+pause > expires {
			if errors.Is(err, ErrOverloaded) {
				l.reporter.shed(err)
			}
			return err
		}
		if !retry.Sleep(ctx, pause) {
			return notSent(ctx.Err())
		}
		now = sinceEpoch()
	}
}
