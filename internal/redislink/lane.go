package redislink

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A lane is the way to one node, for every mechanism. It queues jobs, hands them
// to senders, and has a watchdog that says when the node is down.
type lane struct {
	link  *Link
	index uint32
	down  atomic.Pointer[error] // the breaker: calls fail with this at once

	mu       sync.Mutex
	queues   []*queue
	queued   [classCount]int
	flights  []*flight
	lastSend [classCount]time.Duration
	window   window
	idle     []*sender
	waking   bool // a sender is on its way to the queues
	// How many connections were in use when a flight last had to wait for a new one.
	connections int
	pin         *pin
	unpinnable  bool // the client's options allow no pin
	watchdog
}

// run returns the job's outcome.
func (l *lane) run(ctx context.Context, j *job) error {
	if err := l.enqueue(j); err != nil {
		return err
	}
	leaving := ctx.Done()
	if leaving == nil {
		return <-j.done
	}
	select {
	case err := <-j.done:
		return err
	case <-leaving:
		j.finish(ctx.Err())
		return <-j.done
	}
}

// refusal returns why the lane takes no job, or nil.
func (l *lane) refusal() error {
	if l.link.life.Err() != nil {
		return notSent(ErrClosed)
	}
	if err := l.down.Load(); err != nil {
		return *err
	}
	return nil
}

func (l *lane) enqueue(j *job) error {
	class := l.link.classOf(j)
	l.mu.Lock()
	if err := l.refusal(); err != nil {
		l.mu.Unlock()
		return err
	}
	if s := l.borrow(j, class); s != nil {
		l.mu.Unlock()
		s.attempt()
		return nil
	}
	defer l.mu.Unlock()
	if class == unrouted && l.link.ready.Load() {
		j.finish(nil)
		return nil
	}
	list := l.queueFor(j.program, class).list(j)
	if len(*list) >= maxQueued {
		return notSent(errQueueFull)
	}
	*list = append(*list, j)
	l.queued[class]++
	l.startWatching()
	l.wakeSender(j.queued)
	return nil
}

func (l *lane) queueFor(p *program, c class) *queue {
	for _, q := range l.queues {
		if q.program == p && q.class == c {
			return q
		}
	}
	l.queues = append(l.queues, &queue{program: p, class: c})
	return l.queues[len(l.queues)-1]
}

func (l *lane) depth() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.waiting()
}

// The caller of each of the following methods holds l.mu.

func (l *lane) waiting() (n int) {
	for _, queued := range l.queued {
		n += queued
	}
	return n
}

// nextClass returns a class that has jobs, and room for them in flight.
func (l *lane) nextClass(now time.Duration) (class, bool) {
	var batches, weights [classCount]int
	connecting := 0
	for _, f := range l.flights {
		if f.state == withdrawn {
			connecting++
		} else {
			batches[f.class]++
			weights[f.class] += f.weight
		}
	}
	// Another batch would only begin another handshake.
	if connecting > 0 && (len(l.flights)-connecting >= max(l.connections, 1) || l.quiet > l.link.opts.Timeout/2) {
		return 0, false
	}
	next, found := small, false
	for c := range unrouted {
		room := batches[c] < usualSenders || c != large && l.window.admits(batches[c], weights[c], l.queued[c], now-l.lastSend[c])
		if l.queued[c] > 0 && room && (!found || l.lastSend[c] < l.lastSend[next]) {
			next, found = c, true
		}
	}
	return next, found
}

// wakeSender wakes or starts a sender if one is wanted.
func (l *lane) wakeSender(now time.Duration) {
	if l.waking {
		return
	}
	if _, wanted := l.nextClass(now); !wanted {
		return
	}
	if last := len(l.idle) - 1; last >= 0 {
		l.idle[last].wake <- nil
		l.idle, l.waking = l.idle[:last], true
	} else {
		l.waking = l.link.goroutines.Go(func() { newSender(l).run(nil) })
	}
}

// launch registers f, so that the watchdog times it.
func (l *lane) launch(f *flight, now time.Duration) *flight {
	f.started, f.alone = l.clock, len(l.flights) == 0
	l.flights, l.lastSend[f.class] = append(l.flights, f), now
	return f
}

func (l *lane) retire(f *flight) {
	if i := slices.Index(l.flights, f); i >= 0 {
		l.flights = slices.Delete(l.flights, i, i+1)
	}
}

// requeue puts the jobs of a withdrawn flight back at the front.
func (l *lane) requeue(f *flight) {
	fronts := map[*[]*job][]*job{}
	for _, j := range f.jobs {
		if j.decided.Load() && j.program.resolve {
			l.link.tell(j, NeverRan)
			continue
		}
		l.queued[f.class]++
		list := l.queueFor(j.program, f.class).list(j)
		j.requeued, fronts[list] = true, append(fronts[list], j)
	}
	for list, front := range fronts {
		*list = append(front, *list...)
	}
	f.state, f.jobs = withdrawn, nil
}

// dequeue removes the queued jobs for which drop reports true.
func (l *lane) dequeue(drop func(*job) bool) {
	for _, q := range l.queues {
		l.queued[q.class] -= q.remove(drop)
	}
}

// failAll ends every job: with unsent if it surely has not run, and else with sent.
func (l *lane) failAll(unsent, sent error) {
	l.flights = slices.DeleteFunc(l.flights, func(f *flight) bool {
		if f.withdraw() {
			l.requeue(f)
		} else if f.state == active {
			f.abandon(sent)
			return f.class != large // its bytes are still on their way
		}
		return f.state == withdrawn
	})
	l.dequeue(func(j *job) bool {
		j.finish(unsent)
		return true
	})
}

func (l *lane) close() {
	l.mu.Lock()
	l.failAll(notSent(ErrClosed), ErrClosed)
	p := l.pin
	l.mu.Unlock()
	if p != nil {
		l.unpin(p)
	}
}
