package redislink

import (
	"slices"
	"sync/atomic"
	"time"
)

// A flight is one round trip. Its lane's mutex guards the fields.
type flight struct {
	class         class
	jobs          []*job
	weight, bytes int
	alone         bool // no other was in flight when it began
	state         state
	started, sent time.Duration // by the watchdog's clock

	commands []*command // fixed once the stage has left encoding
	attempt  int        // how many flights carried these commands before
	inDoubt  bool       // one of them may have run
	pause    time.Duration

	// hasty says that it travels on a pinned connection, with the short timeout. Only its
	// sender uses it, so it needs no lock.
	hasty bool

	// stage is one of the constants below, or else when go-redis began to write the flight.
	stage atomic.Int64
}

const (
	encoding   = 0
	connecting = -1 // go-redis has it, and is finding or making a connection
	cancelled  = -2
)

type state uint8

const (
	active     state = iota
	finished         // its sender is handing out the replies
	withdrawn        // its jobs are back in the queue, and it will have no effect
	superseded       // another flight carries its commands
	abandoned        // its callers have been given an error
)

func (f *flight) add(j *job) {
	f.jobs, f.weight, f.bytes = append(f.jobs, j), f.weight+max(j.Weight, 1), f.bytes+j.Bytes
}

// writtenAt returns when a connection took the flight, or a time that is not positive.
func (f *flight) writtenAt() time.Duration { return time.Duration(f.stage.Load()) }

// withdraw makes sure that the flight will have no effect, if it still can. The
// handshake that it may have begun goes on.
func (f *flight) withdraw() bool {
	return f.state == active && !f.inDoubt && f.stage.CompareAndSwap(connecting, cancelled)
}

func (f *flight) abandon(err error) {
	for _, j := range f.jobs {
		j.finish(err)
	}
	f.state, f.jobs = abandoned, nil
}

// repeat returns a flight that sends some of f's commands again. Their serials
// stay, so each takes effect once, whatever became of the earlier copy.
func (f *flight) repeat(commands []*command) *flight {
	next := &flight{class: f.class, attempt: f.attempt + 1}
	for _, c := range commands {
		again := &command{request: c.request}
		again.argv = slices.Clone(c.argv)
		again.setSerial(next)
		next.commands = append(next.commands, again)
		for _, j := range c.jobs {
			next.add(j)
		}
	}
	next.stage.Store(connecting)
	return next
}

// A serial is a script's first argument. go-redis marshals it as it writes the command,
// after any handshake, and through any wrapper. That is how the link knows whether it
// is waiting for Redis or for a connection, and so tells an outage from a busy pool.
//
// go-redis has no other sign of that moment. Its hooks and its Limiter run before a connection
// is taken from the pool, and OnConnect is the user's to set. Should it ever marshal sooner, a
// flight would count as written too early: it could then no longer be withdrawn, and a slow
// handshake would look like an outage, but nothing would run twice.
type serial struct {
	text   serialText
	flight *flight
}

// MarshalBinary gives a withdrawn flight an empty serial, which receipt.lua ignores.
func (s *serial) MarshalBinary() ([]byte, error) {
	stage := &s.flight.stage
	if stage.Load() == connecting {
		stage.CompareAndSwap(connecting, int64(max(sinceEpoch(), 1)))
	}
	if stage.Load() == cancelled {
		return nil, nil
	}
	return s.text[:], nil
}

// String is for the hooks that log commands.
func (s *serial) String() string { return string(s.text[:]) }
