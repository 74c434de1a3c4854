package engine

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"
)

// A Ref is embedded in the Guard, so that adapters can reach its Engine and users cannot.
type Ref struct{ engine *Engine }

// NewRef returns a Ref to e.
func NewRef(e *Engine) Ref { return Ref{e} }

func (r Ref) ref() *Engine { return r.engine }

// Of returns the Engine of an interceptor.Guard.
func Of(guard interface{ ref() *Engine }) *Engine { return guard.ref() }

// RefusalIn returns the guard's refusal that err is or wraps, or nil.
func (e *Engine) RefusalIn(err error) error {
	if r := e.config.RefusalIn(err); r != nil {
		return r.Err
	}
	return nil
}

// NewRequest returns an empty request, for a transport that must receive it before the handler does.
func (m *Method) NewRequest() proto.Message { return m.input.New().Interface() }

// CopyMessage hands src on to the message that a handler receives into, which may have another Go type.
func CopyMessage(into any, src proto.Message) error {
	dst := asMessage(into)
	switch {
	case dst == nil:
		return errors.New("the handler receives into something other than a protobuf message")
	case dst.ProtoReflect().Type() == src.ProtoReflect().Type():
		proto.Reset(dst)
		proto.Merge(dst, src)
		return nil
	}
	wire, err := proto.Marshal(src)
	if err != nil {
		return err
	}
	return proto.Unmarshal(wire, dst)
}

// MaxResultSize returns the size above which no result is stored.
func (m *Method) MaxResultSize() int { return cmp.Or(m.engine.config.MaxResultSize, 4<<20) }

// ReportedQuotas returns the quotas to report for the call whose handler has ctx, if
// any. It is for headers that leave before the handler returns. A meter that has
// been spent from counts for that much, and any other reservation in full.
func (m *Method) ReportedQuotas(ctx context.Context) []Quota {
	if !m.engine.config.ReportQuotas {
		return nil
	}
	switch c, s := callIn(ctx); {
	case s != nil:
		return s.quotas(nil)
	case c != nil:
		return c.settledQuotas(nil)
	}
	return nil
}

// Metadata calls set with each name and value that a transport reports for r.
func Metadata(r Reply, quotas []Quota, set func(name, value string)) {
	if r.Replayed {
		set("idempotency-replayed", "true")
	}
	if r.Refusal != nil {
		quotas = r.Refusal.AppendQuotas(make([]Quota, 0, 8)) // on the stack
		if r.Refusal.RetryAfter > 0 {
			set("retry-after", strconv.FormatInt(UnitsUp(r.Refusal.RetryAfter, time.Second), 10))
		}
	}
	if len(quotas) > 0 {
		q := TightestFirst(quotas)[0]
		set("ratelimit-limit", strconv.FormatInt(q.Count+q.Granted, 10)) // or more could remain than the limit
		if r.Refusal.ReadCounters() {
			set("ratelimit-remaining", strconv.FormatInt(q.Remaining, 10))
			set("ratelimit-reset", strconv.FormatInt(UnitsUp(q.Reset, time.Second), 10))
		}
	}
}

// UnitsUp rounds up, so that a caller who waits as told is not early.
func UnitsUp(d, unit time.Duration) int64 { return int64(d/unit + min(d%unit, 1)) }
