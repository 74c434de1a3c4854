package engine

import (
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/engine/telemetry"
)

// An Upload is the transport of a plain HTTP route. Its request has yet to be read, and the caller
// chooses how large it is. The request also has more to it than the message that the rules see.
type Upload interface {
	Transport

	// ReadRequest reads as much as the message needs. Its error has a code, and is the call's answer.
	ReadRequest() (proto.Message, error)
	// ReadRest reads what is left, for a call with an idempotency key. An error with a code
	// is the call's answer, and any other is the server's failure.
	ReadRest() error
	// Fingerprint extends the fingerprint of the message to all of the request.
	Fingerprint(ofMessage string) (string, error)
}

// An UploadMethod is a Method whose step 1 has two parts. The limits that need no request decide
// before it is read, so they also count the calls whose request cannot be read. The other limits
// decide afterwards.
type UploadMethod struct{ method *Method }

// uploadLimits are those that an UploadMethod does not take before the request is read.
type uploadLimits struct {
	afterRead []*rate.Limit
	// onFailure are the limits of step 3 that can count a request which could not be read.
	onFailure []*rate.Limit
}

// needsRequest reports whether a limit reads the request, or a variable, whose function is given
// the request.
func needsRequest(l *rate.Limit) bool { return l.Reads.Request || l.Reads.Vars }

// followsRead reports whether a limit decides after the request is read. A prefetched quota does,
// since its units cannot be reserved during the read.
func followsRead(l *rate.Limit) bool { return needsRequest(l) || l.Quota && l.Prefetch > 0 }

// ForUploads sorts the limits of m for calls that come as an [Upload].
func (m *Method) ForUploads() *UploadMethod {
	split := *m
	split.admission, split.upload = nil, &uploadLimits{}
	for _, l := range m.admission {
		if followsRead(l) {
			split.upload.afterRead = append(split.upload.afterRead, l)
		}
	}
	for _, l := range m.admission {
		if !followsRead(l) {
			early := *l
			early.Provisional = l.Provisional || l.MayBeRefundedBy(split.upload.afterRead)
			split.admission = append(split.admission, &early)
			split.holds = split.holds || l.Quota // which is reserved until the request proves good
		}
	}
	split.upload.onFailure = slices.DeleteFunc(slices.Clone(m.outcome), func(l *rate.Limit) bool {
		return needsRequest(l) || l.Quota || l.Metered
	})
	return &UploadMethod{&split}
}

// Run is [Method.Unary] for an Upload.
func (u *UploadMethod) Run(ctx context.Context, t Upload, handler func(ctx context.Context, record bool) Reply) (any, error) {
	c := &call{Context: ctx, transport: t, method: u.method}
	r := c.run(u.method.admission, func(ctx context.Context) Reply {
		c.keepArrival(false) // the handler never sees the message
		r := handler(ctx, c.claim != nil)
		c.leaveSlots(&r)
		return r
	})
	if r.Refusal != nil && r.Refusal.onReject != "" && !c.uploadRead { // on_reject is promised the request
		c.request, _ = t.ReadRequest()
	}
	if r.Refusal != nil && c.request == nil {
		r.Refusal.onReject = ""
	}
	c.reject(&r, c.request)
	c.report(r, c.settledQuotas)
	return r.Response, r.Err
}

// readUpload is the second part of step 1.
func (c *call) readUpload() error {
	limits := c.method.upload
	if limits == nil {
		return nil
	}
	c.uploadRead = true
	request, err := c.transport.(Upload).ReadRequest()
	if err != nil {
		return c.countBadUpload(err)
	}
	c.request = request
	if err := c.takeSlots(true); err != nil {
		return err
	}
	if len(limits.afterRead) == 0 {
		return nil
	}
	c.afterRead = &charge{reservesQuotas: len(c.method.Locks) > 0}
	err = c.takeOrRefund(c.afterRead, limits.afterRead)
	if err != nil || len(c.method.outcome) == 0 {
		c.confirmAdmission()
	}
	return err
}

// readRest reads all of an Upload before its key is claimed.
func (c *call) readRest() error {
	if c.method.upload == nil {
		return nil
	}
	err := c.transport.(Upload).ReadRest()
	if err == nil {
		return nil
	}
	if _, _, coded := c.transport.Status(err); coded {
		return c.countBadUpload(err)
	}
	c.incident(telemetry.UploadNotKept, c.method.Idempotency.Name, err)
	return c.storeFailed(&c.method.Idempotency.Rule, err)
}

// countBadUpload lets count_if and final_cost judge a request that could not be read, as if the
// handler had returned that error. A wrong signature can then count like a wrong password.
func (c *call) countBadUpload(failure error) error {
	var err error
	if limits := c.method.upload.onFailure; len(limits) > 0 {
		c.reserved = &charge{}
		err = c.takeOrRefund(c.reserved, limits)
	}
	if c.confirmAdmission(); err != nil {
		return err
	}
	c.code, c.message = c.statusOf(failure)
	for _, ch := range []*charge{&c.admitted, c.reserved} {
		c.evaluateCosts(ch, &Reply{Err: failure})
		ch.waiveQuotas()
	}
	return failure
}

// waiveQuotas takes the quotas out of the final costs, since the handler has not run.
func (ch *charge) waiveQuotas() {
	if !ch.granted() {
		return
	}
	costs := ch.costs
	for i, check := range ch.checks {
		if !check.Reserve {
			continue
		}
		if ch.limits[i].Quota {
			costs[0] = 0
		}
		costs = costs[1:]
	}
}
