package engine

import (
	"context"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/engine/billing"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
)

// A call is one unary call or stream on its way through its method's rules. It is also the
// input of their expressions and the root of the handler's context, so that all of
// this costs a single allocation.
type call struct {
	context.Context // the caller's
	transport       Transport
	method          *Method
	request         proto.Message
	caller          caller
	// peeking says that the rules are only evaluated, so that nothing is decided.
	peeking bool
	// uploadRead says that the transport has been asked for the request.
	uploadRead bool

	holdings
	ending
}

// holdings are what the steps before the handler have taken, and release gives back.
type holdings struct {
	admitted  charge
	afterRead *charge       // the second part of step 1, for an Upload
	reserved  *charge       // nil where step 1 took all the limits
	metering  *metering     // nil unless the method has metered rules
	bill      *billing.Bill // nil unless something follows from the charges
	claim     *claims.Claim
	pending   *pendingKey       // nil unless the method claims its key last
	anonymous *answer.Anonymous // nil unless the scope of the key names nobody
	locking   callLocks
	shedding  *shedding // nil unless the method has shed rules
	// handlerCtx is the call's context, wrapped by its claim and its locks.
	handlerCtx context.Context
}

// An ending is how the handler has ended, and what is to become of the idempotency key.
type ending struct {
	// These are what expressions read as response and status.
	response proto.Message
	message  string
	code     code.Code

	// noEffect says that the handler ran, but its key is to be freed.
	noEffect bool
	// hasResult says that release is to store result, in the same round trip as it unlocks.
	hasResult bool
	result    []byte
}

// Unary runs handler under the rules of m, and has t write the metadata. With
// record, the reply may be replayed, so handler adds the metadata that it has set.
func (m *Method) Unary(ctx context.Context, t Transport, request any, handler func(ctx context.Context, record bool) Reply) (any, error) {
	c := &call{Context: ctx, transport: t, method: m, request: asMessage(request)}
	if c.request == nil && m.enforced != nil && (m.Reads.Request || m.Idempotency != nil) {
		return nil, c.notProtobuf()
	}
	r := c.run(m.admission, func(ctx context.Context) Reply {
		c.keepArrival(true)
		r := handler(ctx, c.claim != nil)
		c.leaveSlots(&r)
		if m.spends && r.Err == nil {
			if refused := c.spendFor(r.Response); refused != nil {
				return *refused
			}
		}
		return r
	})
	c.reject(&r, c.request)
	c.report(r, c.settledQuotas)
	return r.Response, r.Err
}

// run takes the call through its six steps.
func (c *call) run(admission []*rate.Limit, handler func(context.Context) Reply) (r Reply) {
	if calls := &c.method.engine.calls; c.method.holds && calls.Enter() { // after Close, admit refuses
		defer calls.Leave()
	}
	if c.method.bills {
		c.bill = c.method.engine.Books.Open(c.method.FullMethod)
	}
	if c.method.metered {
		c.metering = &metering{began: c.method.engine.Now()}
		c.method.engine.metered.Store(c, nil)
		defer c.method.engine.metered.Delete(c)
	}
	c.handlerCtx = c
	started := false
	defer func() { c.release(started, r.Refusal) }() // also after a panic, which travels on

	if err := c.checkHeaders(); err != nil {
		return c.failed(err)
	}
	if c.method.sheds != nil {
		c.shedding = &shedding{}
		defer c.leaveSlots(nil)
	}
	if err := c.takeSlots(false); err != nil { // before anything is charged
		return c.failed(err)
	}
	if err := c.admit(admission); err != nil { // 1
		return c.failed(err)
	}
	if err := c.readUpload(); err != nil { // the rest of 1, for a plain HTTP route
		return c.failed(err)
	}
	if replay, err := c.claimKey(); err != nil { // 2, which may take the locks ahead
		return c.failed(err)
	} else if replay != nil {
		return *replay
	}
	if err := c.reserve(); err != nil { // 3
		return c.failed(err)
	}
	if err := c.lock(); err != nil { // 4
		return c.failed(err)
	}
	if err := c.confirmSlots(); err != nil {
		return c.failed(err)
	}
	if replay, err := c.claimPendingKey(); err != nil { // the rest of 2, for a transaction
		return c.failed(err)
	} else if replay != nil {
		return *replay
	}
	started = true
	if !c.mayNotArrive() {
		c.chargeQuotas()
	}
	c.startTiming()
	r = handler(c.handlerCtx) // 5
	if started = c.noteDelivery(&r); !started {
		return r
	}
	return c.finish(r) // 6, with release
}

// failed is the reply of a call that a step has ended with err.
func (c *call) failed(err error) Reply {
	refusal, ok := err.(*Refusal) //nolint:errorlint // the steps return theirs bare
	if !ok {
		return Reply{Err: err}
	}
	refusal.Err = c.method.engine.config.RefusalError(refusal)
	return Reply{Err: refusal.Err, Refusal: refusal}
}

// finish stores the handler's result, or leaves that to release, and works out what the call has
// cost.
func (c *call) finish(r Reply) Reply {
	if !c.method.holds {
		return r
	}
	c.metering.end(errReturned)
	c.response = asMessage(r.Response)
	c.code, c.message = c.statusOf(r.Err)
	// A handler that was interrupted may have had its effect, whatever it says.
	known := r.Err == nil || !r.interrupted && !ended(c) && !ended(c.handlerCtx)
	if err := c.storeResult(r); err != nil {
		return c.failed(err)
	}
	if known || r.interrupted { // a stream that was cut short may have sent more than it reserved
		c.evaluateCosts(&c.admitted, &r)
		c.evaluateCosts(c.afterRead, &r)
		c.evaluateCosts(c.reserved, &r)
	}
	if r.Refusal == nil {
		r.Refusal = c.returnedRefusal(r.Err)
	}
	return r
}

// release frees whatever the call still holds. The stores do so even if the context has ended.
func (c *call) release(started bool, refusal *Refusal) {
	if !c.method.holds {
		return
	}
	defer func() {
		c.dropKey(started) // last, so that a duplicate that runs next finds the way clear
		c.closeBill()      // only now, so that a slow hook or ledger holds up no other call
	}()
	c.closeMeters(errReturned)
	if !started && refusal != nil && refusal.Reason == reasonStoreUnavailable.name && c.method.engine.calls.Closed() {
		c.refundAdmission() // its retry at another replica must not pay twice
	}
	c.confirmAdmission()
	c.settleAndUnlock(started)
}

// ended reports whether ctx has ended, or its deadline has passed and only its timer has yet to
// fire. A downstream call that shares the deadline may notice it first.
func ended(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() != nil || ok && !time.Now().Before(deadline)
}

func (c *call) Value(key any) any {
	if key == (quotasKey{}) {
		return c
	}
	return c.Context.Value(key)
}

func (c *call) Request() proto.Message   { return c.request }
func (c *call) Response() proto.Message  { return c.response }
func (c *call) Status() (uint32, string) { return uint32(c.code), c.message }

// decided reports one rule's verdict on the call.
func (c *call) decided(d telemetry.Decision) {
	if t := c.method.engine.telemetry; !c.peeking && t.Wanted(c.Context) {
		d.Method = c.method.FullMethod
		t.Decided(c.Context, d)
	}
}

func (c *call) incident(what telemetry.Incident, rule string, cause error) {
	c.method.engine.telemetry.Incident(c.Context, what, c.method.FullMethod, rule, cause)
}
