package engine

import (
	"cmp"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/protoguard/protoguard/idempotency"
	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/safeguard"
	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/ratelimit"
)

// A Method is a plan, sorted into the steps of a call and bound to its stores.
type Method struct {
	*policy.Plan
	engine *Engine

	// sheds decide before step 1.
	sheds []*shedRule
	// admission holds the limits of step 1. outcome holds those of step 3: the outcome limits and
	// the quotas. Without idempotency there is no step 2, so admission holds them all.
	admission, outcome []*rate.Limit
	// upload is set only in an [UploadMethod]. It holds the limits that wait for the request, and
	// admission then lacks them.
	upload *uploadLimits
	// eachMessage is taken for every message of a stream.
	eachMessage []*rate.Limit
	// holds says that a call has something to release at step 6.
	holds bool
	// metered says that some rate limit is metered.
	metered bool
	// spends says that some rate limit has `spend`, and keepsResponse that another expression reads a stream's last message.
	spends, keepsResponse bool
	// bills says that a ledger or a hook follows from some charge.
	bills bool
	// inRedis says that the key and the locks, if any, are in the guard's Redis,
	// and so can share scripts.
	inRedis bool
	// endsAtOnce says that step 6 is one round trip. It is false with meters, which must close
	// before the locks are freed: a lock's next holder may spend from the same budget.
	endsAtOnce bool
	// enforced is the first rule that is not a shadow rule, or nil. A refusal that no rule caused is
	// put down to it.
	enforced *policy.Rule

	keyHandling // zero without an idempotency rule

	input, output protoreflect.MessageType
}

// keyHandling is how a method's idempotency rule is served.
type keyHandling struct {
	runner             *claims.Runner
	fingerprintVersion uint32
	safeguard          *safeguard.Safeguard // nil without Redis
	storeIfInputs      expr.Inputs
	// inTx says that a claim is a SQL transaction.
	inTx bool
	// claimsLast says that the key is claimed only after steps 3 and 4. They may wait,
	// and a transaction would hold its connection meanwhile.
	claimsLast bool
}

func newMethod(e *Engine, plan *policy.Plan) *Method {
	m := &Method{
		Plan:   plan,
		engine: e,
		holds:  plan.Idempotency != nil || len(plan.Locks) > 0,
		input:  messageType(plan.Method.Input()),
		output: messageType(plan.Method.Output()),
	}
	for _, r := range plan.Sheds {
		if m.sheds = append(m.sheds, e.bindShed(r)); !r.Shadow {
			m.enforced = cmp.Or(m.enforced, &r.Rule)
		}
	}
	for _, r := range plan.RateLimits {
		group := &m.admission
		if r.EachMessage {
			group = &m.eachMessage
		} else if (r.Outcome || r.Quota) && plan.Idempotency != nil {
			group = &m.outcome
		}
		l := rate.Bind(plan, r, e.RateLimitStores[r.Store])
		*group, m.bills = append(*group, l), m.bills || e.Books.Wants(l)
		m.holds = m.holds || r.Outcome || m.bills
		m.spends, m.keepsResponse = m.spends || r.Spends(), m.keepsResponse || l.ReadLate.Response && !r.Metered
		m.metered = m.metered || r.Metered
		if !r.Shadow {
			m.enforced = cmp.Or(m.enforced, &r.Rule)
		}
	}
	for _, l := range m.admission {
		l.Provisional = l.MayBeRefundedBy(m.outcome)
	}
	if plan.Idempotency != nil {
		m.enforced = cmp.Or(m.enforced, &plan.Idempotency.Rule)
		m.runner, m.fingerprintVersion = e.Runners[plan.Idempotency.Store], plan.Idempotency.FingerprintVersion()
		_, m.inTx = e.config.Stores.Idempotency[plan.Idempotency.Store].(idempotency.TxStore)
		m.claimsLast, m.storeIfInputs = m.inTx && m.waitsAfterKey(), plan.Idempotency.LateInputs()
	}
	if len(plan.Locks) > 0 {
		m.enforced = cmp.Or(m.enforced, &plan.Locks[0].Rule)
	}
	inRedis := func(store string) bool { return store == "" || store == RedisStore }
	m.inRedis = e.redis != nil && (plan.Idempotency == nil || inRedis(plan.Idempotency.Store)) &&
		!slices.ContainsFunc(plan.Locks, func(l *policy.Lock) bool { return !inRedis(l.Store) })
	m.endsAtOnce = m.inRedis && !m.metered && (plan.Idempotency != nil || len(plan.Locks) > 0)
	return m
}

func (m *Method) waitsAfterKey() bool {
	return slices.ContainsFunc(m.Locks, func(l *policy.Lock) bool { return l.Wait > 0 }) ||
		slices.ContainsFunc(m.outcome, func(l *rate.Limit) bool {
			meetsReservations := l.Outcome || l.Shared || len(m.Locks) > 0
			return !l.Shadow && (l.Wait > 0 || meetsReservations && l.Bound.Wait != ratelimit.NoWait)
		})
}

// refusesAfterLimits reports whether a call that every rate limit has admitted may yet be turned away.
func (m *Method) refusesAfterLimits() bool { return len(m.Locks) > 0 || m.claimsLast }

// messageType prefers the generated type, which other interceptors and the
// user's functions expect.
func messageType(d protoreflect.MessageDescriptor) protoreflect.MessageType {
	if generated, err := protoregistry.GlobalTypes.FindMessageByName(d.FullName()); err == nil {
		return generated
	}
	return dynamicpb.NewMessageType(d)
}

// newResponse returns an empty response that is dynamic if the request is.
func (m *Method) newResponse(request proto.Message) proto.Message {
	if _, dynamic := request.(*dynamicpb.Message); dynamic {
		return dynamicpb.NewMessage(m.Method.Output())
	}
	return m.output.New().Interface()
}

// asMessage accepts what protobuf codecs accept, and returns nil otherwise.
func asMessage(v any) proto.Message {
	switch v := v.(type) {
	case proto.Message:
		return v
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(v)
	}
	return nil
}

// NewRequest returns an empty request, for a transport that must receive it before the handler does.
func (m *Method) NewRequest() proto.Message { return m.input.New().Interface() }

// MaxResultSize returns the size above which no result is stored.
func (m *Method) MaxResultSize() int { return cmp.Or(m.engine.config.MaxResultSize, 4<<20) }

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
