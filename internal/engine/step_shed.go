package engine

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/protoguard/protoguard/internal/engine/shed"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
	"github.com/protoguard/protoguard/internal/policy"
)

const (
	// A stream that has sent nothing keeps its slots for ten times as long as a first message
	// usually takes, within these bounds. After that it is taken to be waiting for an event.
	shortestSilence, longestSilence = time.Second, 30 * time.Second
	// longestShedHint bounds the middle of a shed call's retry hint.
	longestShedHint = 30 * time.Second
)

// A shedRule is a shed rule of one method. Its Shedder is shared by name.
type shedRule struct {
	*policy.Shed
	shedder *shed.Shedder
	pace    shed.Pace
}

func (e *Engine) bindShed(r *policy.Shed) *shedRule {
	if e.Shedders[r.Name] == nil {
		e.Shedders[r.Name] = shed.New(shed.Config{Min: r.Min, Max: r.Max, MaxQueue: e.config.MaxWaiters, Shadow: r.Shadow})
	}
	return &shedRule{Shed: r, shedder: e.Shedders[r.Name]}
}

// shedding is a call's slots, one for each shed rule that applies to it.
type shedding struct {
	slots []slot // never moved, since the Shedders point into it
	space [1]slot
	left  atomic.Bool
	// discarded says that the handler has waited in a queue of the guard's.
	discarded atomic.Bool

	// These are set only for a stream.
	opened time.Time
	sent   atomic.Bool
}

type slot struct {
	*shedRule
	ticket shed.Ticket
	waited time.Duration
	// shadowed says that a shadow rule would have shed the call.
	shadowed bool
}

// takeSlots queues for a slot of each rule. For an Upload it runs twice: the rules that need
// the request decide after it is read.
func (c *call) takeSlots(afterRead bool) error {
	s := c.shedding
	if s == nil {
		return nil
	}
	if !afterRead {
		if s.slots = s.space[:0]; len(c.method.sheds) > len(s.space) {
			s.slots = make([]slot, 0, len(c.method.sheds))
		}
	}
	for _, rule := range c.method.sheds {
		if needsRead := c.method.upload != nil && (rule.Reads.Request || rule.Reads.Vars); needsRead != afterRead || c.insideSlotOf(rule.shedder) {
			continue
		}
		priority, key, applies, err := c.placeIn(rule)
		if err != nil && !rule.Shadow {
			return c.evaluationFailed(&rule.Rule, err)
		} else if err != nil {
			c.decided(telemetry.Decision{Rule: rule.Name, Result: telemetry.Refused, Reason: reasonRuleEvaluationFailed.name, Shadow: true, Err: err})
			c.incident(telemetry.ExpressionFailed, rule.Name, err)
		}
		if !applies {
			continue
		}
		s.slots = append(s.slots, slot{shedRule: rule, ticket: shed.Ticket{Priority: priority, Key: key, Wait: rule.Wait, Pace: &rule.pace}})
		taken := &s.slots[len(s.slots)-1]
		if taken.waited, err = rule.shedder.Enter(c.Context, &taken.ticket); err != nil && !rule.Shadow {
			return c.noSlot(taken, err)
		}
		taken.shadowed = err != nil
	}
	return nil
}

func (c *call) placeIn(rule *shedRule) (priority int64, key string, applies bool, err error) {
	// A shadow rule must neither wait for a stream's first message nor compute a variable without it.
	if rule.Shadow && c.request == nil && (rule.Reads.Request || rule.Reads.Vars) {
		return 0, "", true, nil
	}
	if applies, err = rule.Applies(c); applies {
		priority, key, err = rule.Place(c)
	}
	return priority, key, applies && err == nil, err
}

// insideSlotOf reports whether a handler that has a slot of shedder made this call. It shares
// that slot, or a full server's handlers would all wait for each other.
func (c *call) insideSlotOf(shedder *shed.Shedder) bool {
	for outer, _ := callIn(c.Context); outer != nil; outer, _ = callIn(outer.Context) {
		for i := range outer.slots() {
			if s := &outer.shedding.slots[i]; s.shedder == shedder && shedder.Runs(&s.ticket) {
				return true
			}
		}
	}
	return false
}

func (c *call) slots() []slot {
	if c.shedding == nil {
		return nil
	}
	return c.shedding.slots
}

// confirmSlots follows the other rules. A call that had to wait for one of those has given up its
// slots meanwhile, and now goes ahead of the queue.
func (c *call) confirmSlots() error {
	for i := range c.slots() {
		s := &c.shedding.slots[i]
		waited, err := s.shedder.Start(c.Context, &s.ticket)
		if s.waited += waited; err != nil {
			return c.noSlot(s, err)
		}
		if waited > 0 && c.handlerCtx.Err() != nil {
			return c.interrupted(&s.Rule)
		}
	}
	for i := range c.slots() {
		s := &c.shedding.slots[i]
		d := telemetry.Decision{Rule: s.Name, Result: telemetry.Allowed, Shadow: s.Shadow, Waited: s.waited}
		if s.shadowed {
			d.Result, d.Reason = telemetry.Refused, reasonServerOverloaded.name
		}
		c.decided(d)
	}
	return nil
}

// startTiming keeps out of the handler's time what the call may have waited for since confirmSlots.
func (c *call) startTiming() {
	if slots := c.slots(); len(slots) > 1 || c.method.holds {
		for i := range slots {
			slots[i].shedder.Restart(&slots[i].ticket)
		}
	}
}

// noSlot ends a call that got no slot, and gives back whatever it has been charged.
func (c *call) noSlot(s *slot, err error) error {
	c.leaveSlots(nil)
	c.refundAdmission()
	c.refund(c.reserved)
	switch {
	case errors.Is(err, shed.ErrClosed):
		return c.storeFailed(&s.Rule, errClosed)
	case !errors.Is(err, shed.ErrShed):
		return c.contextError(err)
	}
	r := c.refusal(reasonServerOverloaded, &s.Rule, nil)
	// The hints are spread out, or the calls that were shed together would come back together.
	middle := min(max(r.RetryAfter, s.shedder.Usual(&s.pace)), longestShedHint)
	r.RetryAfter = (middle/2 + rand.N(middle)).Round(time.Millisecond)
	return c.refuse(r, s.waited)
}

// leaveSlots frees the slots, with the handler's reply as evidence if there is one. Only the
// first time counts.
func (c *call) leaveSlots(r *Reply) {
	if c.shedding == nil || c.shedding.left.Swap(true) {
		return
	}
	outcome := shed.Unknown
	if r != nil {
		outcome = c.outcomeOf(r)
	}
	// The end of a stream is evidence only if it has waited in vain for a first message, in a
	// method that usually sends one.
	isStream := !c.shedding.opened.IsZero() && c.method.Method.IsStreamingServer()
	for i := range c.shedding.slots {
		if s := &c.shedding.slots[i]; isStream && (outcome != shed.Late || s.shedder.Usual(&s.pace) == 0) {
			s.shedder.Leave(&s.ticket, shed.Unknown)
		} else {
			s.shedder.Leave(&s.ticket, outcome)
		}
	}
}

// discardTimes makes the calls around ctx no evidence.
func discardTimes(ctx context.Context) {
	for c, _ := callIn(ctx); c != nil; c, _ = callIn(c.Context) {
		if c.shedding != nil {
			c.shedding.discarded.Store(true)
		}
	}
}

func (c *call) outcomeOf(r *Reply) shed.Outcome {
	if c.shedding.discarded.Load() {
		return shed.Unknown
	}
	// A client that reaches its deadline cancels the call, and that may come just before our own timer.
	const timerSkew = 10 * time.Millisecond
	cancelled := c.Err() != nil
	if deadline, ok := c.Deadline(); ok && cancelled && time.Until(deadline) < timerSkew {
		return shed.Late
	}
	switch status, _ := c.statusOf(r.Err); {
	case cancelled, r.Refusal != nil, status == code.Code_CANCELLED, status == code.Code_RESOURCE_EXHAUSTED:
		return shed.Unknown
	case status == code.Code_OK:
		return shed.Done
	case status == code.Code_DEADLINE_EXCEEDED: // of the handler's own call to the back end
		return shed.Late
	case c.method.engine.config.RefusalIn(r.Err) != nil: // of a nested call
		return shed.Unknown
	}
	return shed.Failed
}

// limitStreamSlots keeps a stream from holding its slots for all its life. If the client streams,
// the client sets the pace, so they go at once.
func (c *call) limitStreamSlots() (stop func()) {
	slots := c.slots()
	if len(slots) == 0 || c.method.Method.IsStreamingClient() {
		c.leaveSlots(nil)
		return func() {}
	}
	c.shedding.opened = time.Now()
	if !c.method.Method.IsStreamingServer() { // a proxy may serve a unary method as a stream
		return func() {}
	}
	silence := min(max(10*slots[0].shedder.Usual(&slots[0].pace), shortestSilence), longestSilence)
	timer := time.AfterFunc(silence, func() { c.leaveSlots(nil) })
	return func() { timer.Stop() }
}

// messageSent frees a stream's slots with its first message, whose time is the evidence.
func (c *call) messageSent() {
	s := c.shedding
	if s == nil || s.opened.IsZero() || s.sent.Swap(true) {
		return
	}
	hadLeft, took := s.left.Swap(true), time.Since(s.opened)
	for i := range s.slots {
		if slot := &s.slots[i]; !hadLeft {
			slot.shedder.Leave(&slot.ticket, c.outcomeOf(&Reply{}))
		} else if took < longestSilence { // so that the next stream keeps its slots for long enough
			slot.shedder.Learn(&slot.ticket, took)
		}
	}
}
