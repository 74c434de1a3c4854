package redislink

import (
	"context"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// Handing a lone call to a sender and back wakes two threads, which on loopback
// costs more than the round trip. So while a lane is idle and Redis is prompt, the
// caller makes one attempt itself. Nothing can interrupt it then, so it uses a
// connection that is already made, with a socket deadline far below the store
// timeout. If that fails, a sender repeats the command.

const (
	maxInlineTimeout = 25 * time.Millisecond
	// After a reply this slow, a lone caller leaves its next call to a sender.
	slowReply = 2 * time.Millisecond
	// The client cannot renew or move a connection while it is pinned.
	pinLife = 100 * time.Millisecond
	// A smaller pool has no connection to spare. It is go-redis's smallest default.
	minPoolToPin = 10
)

// A pin is a connection that is kept out of the client's pool for lone callers.
// The lane's mutex guards it.
type pin struct {
	conn           *redis.Conn
	inUse, expired bool
}

func (l *Link) inlineTimeout() time.Duration { return min(maxInlineTimeout, l.opts.Timeout/8) }

// canPin reports whether a client that has connected has a connection to spare, and will keep to its
// timeout. A server's maintenance notice replaces that by a long one, and only a context's deadline then holds.
func canPin(opts *redis.Options) bool {
	notices := opts.MaintNotificationsConfig
	return opts.PoolSize >= minPoolToPin && (opts.MaxActiveConns == 0 || opts.MaxActiveConns >= minPoolToPin) &&
		(opts.ContextTimeoutEnabled || opts.Protocol == 2 || notices == nil || notices.Mode == maintnotifications.ModeDisabled)
}

// sendPinned sends a lone call to a prompt Redis, and keeps the connection that
// it travelled on. For any other flight it reports false.
func (s *sender) sendPinned(f *flight) bool {
	link := s.link
	if link.redis.Single == nil || link.redis.Wrapped || f.class != small || !f.alone || f.attempt > 0 || len(f.commands[0].jobs) > 1 {
		return false
	}
	s.mu.Lock()
	wanted := s.pin == nil && !s.unpinnable && s.window.base > 0 && s.window.latency < slowReply
	s.mu.Unlock()
	if !wanted {
		return false
	}
	hasty := link.redis.Single.WithTimeout(link.inlineTimeout())
	if !canPin(hasty.Options()) {
		s.mu.Lock()
		s.unpinnable = true
		s.mu.Unlock()
		return false
	}
	p := &pin{conn: hasty.Conn()}
	f.hasty = true
	link.exchange(link.sending, p.conn, f.commands)

	s.mu.Lock()
	kept := f.commands[0].err == nil && s.pin == nil && link.life.Err() == nil
	if kept {
		s.pin = p
		time.AfterFunc(pinLife, func() { s.unpin(p) })
	}
	s.mu.Unlock()
	if !kept {
		_ = p.conn.Close()
	}
	return true
}

// unpin gives the connection back to the pool, or leaves that to its user.
func (l *lane) unpin(p *pin) {
	l.mu.Lock()
	p.expired = true
	free := l.pin == p && !p.inUse
	if free {
		l.pin = nil
	}
	l.mu.Unlock()
	if free {
		_ = p.conn.Close()
	}
}

// borrow returns an idle sender, with j in its flight, for the caller to act as.
// If the lane is not idle it returns nil. The caller holds l.mu.
func (l *lane) borrow(j *job, c class) *sender {
	if l.pin == nil || l.pin.inUse || l.pin.expired || c != small || j.Weight > maxBatchWeight ||
		len(l.flights) > 0 || l.waking || len(l.idle) == 0 {
		return nil
	}
	s, f := l.idle[len(l.idle)-1], &flight{class: small, hasty: true}
	f.add(j)
	f.commands = s.group(f.jobs)
	l.idle, l.pin.inUse, s.flight, s.pinned = l.idle[:len(l.idle)-1], true, l.launch(f, j.queued), l.pin
	return s
}

// A deadline is a context by which a client with ContextTimeoutEnabled sets its socket's deadline. It needs no timer.
type deadline struct {
	context.Context
	at time.Time
}

func (d *deadline) Deadline() (time.Time, bool) { return d.at, true }

// attempt sends the borrowed sender's flight on the calling goroutine, and then
// gives the sender back.
func (s *sender) attempt() {
	f, p := s.flight, s.pinned
	began := f.commands[0].jobs[0].queued
	s.encode(f)
	limit := began + s.link.inlineTimeout()
	s.link.exchange(&deadline{context.Background(), epoch.Add(limit)}, p.conn, f.commands)
	good := f.commands[0].err == nil && sinceEpoch()-began < slowReply
	next, ok := s.finish(f, began)

	s.mu.Lock()
	p.inUse = false
	spent := p.expired || !good
	if !ok { // the watchdog has passed its receipts on
		clear(s.receipts)
	}
	if next != nil || s.waiting() > 0 || s.link.life.Err() != nil {
		s.wake <- next
	} else {
		s.retire(f)
		s.idle = append(s.idle, s)
	}
	s.mu.Unlock()
	if spent {
		s.unpin(p)
	}
}
