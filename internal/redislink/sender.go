package redislink

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"time"

	"github.com/protoguard/protoguard/internal/redislink/failure"
)

// After this many copies, a command that Redis refuses, or a large one whose
// connection breaks, fails its callers.
const maxRefusedCopies, maxLargeCopies = 4, 2

// A sender is a goroutine that sends one flight at a time. Callers cannot wait
// in go-redis themselves, because its reads ignore their deadlines.
type sender struct {
	*lane
	wake     chan *flight // brings what an inline attempt left unfinished, if anything
	flight   *flight      // the latest, which keeps its place in the window until the next
	pinned   *pin         // while a caller has borrowed the sender
	receipts map[*program]*receipts
	keys     []string // scratch
	args     []any    // scratch
}

func newSender(l *lane) *sender {
	return &sender{lane: l, wake: make(chan *flight, 1), receipts: map[*program]*receipts{}}
}

// run begins with f, unless that is nil.
func (s *sender) run(f *flight) {
	for {
		if f != nil && !s.complete(f) {
			return
		}
		if f = s.take(); f != nil {
			s.encode(f)
		} else if !s.waitForWork(&f) {
			return
		}
	}
}

// take returns the next flight. If there is none, it makes s idle.
func (s *sender) take() *flight {
	now := sinceEpoch()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retire(s.flight)
	s.flight, s.waking = nil, false
	for {
		class, ok := s.nextClass(now)
		if !ok {
			s.idle = append(s.idle, s)
			return nil
		}
		f := &flight{class: class, jobs: make([]*job, 0, min(s.queued[class], maxBatchWeight))}
		for _, q := range s.queues {
			if q.class == class {
				s.queued[class] -= q.take(f)
			}
		}
		if len(f.jobs) > 0 {
			s.launch(f, now)
			f.commands = s.group(f.jobs)
			s.wakeSender(now)
			return f
		}
	}
}

// waitForWork waits to be woken. It reports false if the sender is to end.
func (s *sender) waitForWork(unfinished **flight) bool {
	select {
	case *unfinished = <-s.wake:
		return true
	case <-s.link.life.Done():
	}
	s.mu.Lock()
	i := slices.Index(s.idle, s)
	if i >= 0 {
		s.idle = slices.Delete(s.idle, i, i+1)
	}
	s.mu.Unlock()
	if i < 0 { // woken or borrowed meanwhile
		*unfinished = <-s.wake
	}
	return i < 0
}

// group makes a command for each program and slot. The jobs are in order of program.
func (s *sender) group(jobs []*job) (commands []*command) {
	for len(jobs) > 0 {
		n := 1
		for n < len(jobs) && jobs[n].program == jobs[0].program {
			n++
		}
		own := jobs[:n]
		if jobs = jobs[n:]; s.link.Clustered() {
			slices.SortStableFunc(own, func(a, b *job) int { return cmp.Compare(a.Slot, b.Slot) })
		}
		for len(own) > 0 {
			c := &command{request: request{program: own[0].program, slot: own[0].Slot}}
			for n = 0; n < len(own) && own[n].Slot == c.slot; n++ {
				c.durable = c.durable || own[n].Durable && s.link.opts.Replicas > 0
			}
			c.jobs, own, commands = own[:n], own[n:], append(commands, c)
		}
	}
	return commands
}

func (s *sender) encode(f *flight) {
	oldest := sinceEpoch()
	now := oldest
	for _, c := range f.commands {
		r := s.receipts[c.program]
		if r == nil {
			r = s.link.newReceipts()
			s.receipts[c.program] = r
		}
		c.receipt, c.number, oldest = r.key(c.slot), r.next(), min(oldest, c.jobs[0].queued)
		s.keys, s.args = c.program.encode(c, append(s.keys[:0], c.receipt), s.args[:0])
		c.build(f, s.keys, s.args)
		clear(s.args)
	}
	s.link.reporter.queued(now - oldest)
	f.stage.Store(connecting)
}

// complete sends a flight, and repeats it until each command has an outcome. It reports false if the watchdog has
// given up on the sender.
func (s *sender) complete(f *flight) bool {
	for {
		if f.pause > 0 {
			if time.Sleep(f.pause); f.writtenAt() == cancelled {
				s.mu.Lock()
				defer s.mu.Unlock()
				s.retire(f)
				return false
			}
		}
		began, busy := sinceEpoch(), f.weight > 1
		if !s.sendPinned(f) {
			s.link.send(f)
		}
		next, ok := s.finish(f, began)
		if next == nil {
			if busy {
				runtime.Gosched() // the callers just answered fill the next batch
			}
			return ok
		}
		f = next
	}
}

// finish answers the callers of a flight that has returned, and returns the flight
// that is to repeat the rest.
func (s *sender) finish(f *flight, began time.Duration) (next *flight, ok bool) {
	now, written := sinceEpoch(), f.writtenAt() > 0
	var done, again []*command
	var firstErr error
	answered := false
	for i, c := range f.commands {
		answered = answered || c.err == nil || failure.IsReply(c.err)
		if c.err != nil && !isNoScript(c.err) && !failure.IsMigration(c.err) {
			firstErr = cmp.Or(firstErr, c.err)
		}
		switch {
		case c.err != nil && s.shouldRepeat(f, c):
			again = append(again, c)
		case len(again) == 0:
			done = f.commands[: i+1 : i+1]
		default:
			done = append(done, c)
		}
	}

	s.mu.Lock()
	state := f.state
	if answered {
		s.answered(f, now, firstErr == nil)
	}
	if state == active && len(again) == 0 {
		s.flight, f.state, f.jobs = f, finished, nil
	} else if s.retire(f); state == active {
		next = s.launch(f.retry(again, written), now)
		s.startWatching()
	} else {
		s.wakeSender(now)
	}
	s.mu.Unlock()

	if state == active {
		s.link.reporter.roundTrip(now-began, firstErr)
		if firstErr != nil {
			s.suspect(firstErr)
		}
		if slices.ContainsFunc(f.commands, func(c *command) bool { return c.err != nil && !isNoScript(c.err) }) {
			s.link.redis.ReloadLayout(s.link.life)
		}
	}
	if state == active || state == abandoned {
		for _, c := range done {
			s.deliver(c, written)
		}
	}
	return next, state == active
}

// shouldRepeat reports whether the sender is to send a failed command again.
func (s *sender) shouldRepeat(f *flight, c *command) bool {
	// Our own short timeout must not lose a reply that is for Late.
	cutShort := f.hasty && f.writtenAt() > 0 && !failure.IsReply(c.err) && !c.program.resolve
	switch {
	case !cutShort && !slices.ContainsFunc(c.jobs, func(j *job) bool { return !j.decided.Load() }):
		return false
	case isNoScript(c.err):
		return true
	case s.link.life.Err() != nil:
		return false
	case failure.IsMigration(c.err): // only its own receipt can say whether an earlier copy ran
		return c.inDoubt
	case failure.IsReply(c.err):
		return isFailover(c.err) && f.attempt+1 < maxRefusedCopies
	default: // the watchdog says when to stop
		return f.class != large || f.attempt+1 < maxLargeCopies
	}
}

// retry is repeat for commands that have failed.
func (f *flight) retry(failed []*command, written bool) *flight {
	next := f.repeat(failed)
	for i, c := range next.commands {
		err := failed[i].err
		c.inDoubt = c.inDoubt || written && !failure.IsReply(err)
		if next.inDoubt = next.inDoubt || c.inDoubt; isNoScript(err) {
			c.sendSource()
		} else if f.attempt > 0 || failure.IsReply(err) {
			next.pause = min(firstPause<<min(2*f.attempt, 8), lastPause)
		}
	}
	return next
}

// deliver answers a command's callers.
func (s *sender) deliver(c *command, written bool) {
	err, fate := c.err, NeverRan
	c.inDoubt = c.inDoubt || err != nil && written && !failure.IsReply(err)
	switch {
	case err == nil:
		if err, fate = c.decode(c.reply), Ran; err != nil {
			fate = Unknown
		}
		if trouble := cmp.Or(err, c.unacknowledged); trouble != nil {
			s.link.reporter.logFailure(trouble)
		}
	case !failure.IsReply(err):
		err = failure.Overloaded("its connection broke: " + err.Error())
	case c.inDoubt:
	case failure.IsMigration(err):
		err = notSent(errMigrating)
	case failure.IsCrossSlot(err):
		s.link.redis.SetClustered()
		err = notSent(errResharded)
	case isRefusal(err):
		err = notSent(err)
	}
	resolving := c.err != nil && c.inDoubt && c.program.resolve
	for _, j := range c.jobs {
		outcome := err
		if err == nil && j.Durable {
			outcome = c.unacknowledged
		}
		if informed := j.finish(outcome) && (outcome == nil || errors.Is(outcome, ErrNotSent)); !informed && !resolving {
			s.link.tell(j, fate) // a job that failed is not reused
		}
	}
	if resolving {
		delete(s.receipts, c.program) // a later batch would overwrite the receipt
		s.link.resolve(c)
	}
}
