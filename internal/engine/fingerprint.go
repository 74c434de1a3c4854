package engine

import (
	"context"
	"errors"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/redislink"
)

// uploadFingerprintVersion is the version of the default fingerprint of an [Upload].
const uploadFingerprintVersion = 0x48545431 // "HTT1"

// fingerprintsUpload reports whether all of an Upload counts, as it does unless the rule narrows that.
func (c *call) fingerprintsUpload() bool {
	_, ok := c.transport.(Upload)
	return ok && c.method.Idempotency.FingerprintsWholeRequest()
}

func (c *call) fingerprint() (string, error) {
	fingerprint, err := c.method.Idempotency.Fingerprint(c)
	if err != nil || !c.fingerprintsUpload() {
		return fingerprint, err
	}
	return c.transport.(Upload).Fingerprint(fingerprint)
}

func (c *call) fingerprintVersion() uint32 {
	if c.fingerprintsUpload() {
		return uploadFingerprintVersion
	}
	return c.method.fingerprintVersion
}

// begin claims the key, also where a deploy has changed the rule's fingerprint. Fingerprints that
// different rules have made cannot be compared. If such a retry were told that its key was reused,
// it would take a new key and run twice.
func (c *call) begin(ctx context.Context, req claims.Request, then *redislink.Sequel) (*claims.Claim, claims.Result, error) {
	m := c.method
	claim, earlier, err := m.runner.Begin(ctx, req, then)
	mismatch, ok := errors.AsType[*claims.MismatchError](err)
	if !ok {
		return claim, earlier, err
	}
	record := mismatch.Record
	version := c.fingerprintVersionOf(record)
	if version == req.FingerprintVersion {
		return nil, earlier, claims.ErrKeyReused
	}

	if version == uploadFingerprintVersion {
		earlier, err = c.matchMessage(record)
		return nil, earlier, err
	}

	// The record was made under another rule. The only one that this server can evaluate is the
	// default.
	whole := m.Idempotency.WithDefaultFingerprint()
	if v := whole.FingerprintVersion(); v != req.FingerprintVersion && (version == v || version == 0) {
		if fingerprint, err := whole.Fingerprint(c); err == nil {
			req.Fingerprint, req.FingerprintVersion, req.RerunAbandoned = []byte(fingerprint), v, false
			claim, earlier, err = m.runner.Begin(ctx, req, nil)
			if claim != nil { // the first call had no effect, so a retry may run under today's rule
				claim.Release()
				return nil, earlier, errTryAgain
			}
			if _, ok := errors.AsType[*claims.MismatchError](err); !ok {
				return nil, earlier, err
			}
			if version == m.fingerprintVersion { // the same rule at another door, and another message
				return nil, earlier, claims.ErrKeyReused
			}
		}
	}
	if version == 0 && record.State == claims.Running { // its answer will say more
		return nil, earlier, errTryAgain
	}
	return nil, earlier, claims.ErrOutcomeUnknown
}

// matchMessage answers from the record of an Upload. This call has no URL or body to compare, so
// it compares only the message.
func (c *call) matchMessage(record claims.Record) (none claims.Result, _ error) {
	if record.State == claims.Running {
		return none, errTryAgain
	}
	rule := c.method.Idempotency
	a, err := answer.Decode(record.Result, c.method.newResponse(c.request))
	if err != nil || len(a.Header[answer.MessageKey]) != 1 {
		return none, claims.ErrOutcomeUnknown
	}
	switch fingerprint, err := rule.WithDefaultFingerprint().Fingerprint(c); {
	case err == nil && fingerprint == a.Header[answer.MessageKey][0]:
		return claims.Result{Value: record.Result, Replayed: true, Attempt: record.Attempt}, nil
	case rule.FingerprintsWholeRequest():
		return none, claims.ErrKeyReused
	}
	return none, claims.ErrOutcomeUnknown
}

// fingerprintVersionOf returns the version of the rule that made record, or zero
// if that is not known. Not every store keeps it, so the answer has a copy.
func (c *call) fingerprintVersionOf(record claims.Record) uint32 {
	if record.FingerprintVersion != 0 {
		return record.FingerprintVersion
	}
	a, err := answer.Decode(record.Result, c.method.newResponse(c.request))
	if err != nil {
		return 0
	}
	// An earlier release stored no version. If the method has the default fingerprint now, assume
	// that it had then. Otherwise no key from before the upgrade could be reported as reused.
	if m := c.method; a.FingerprintVersion == 0 && m.fingerprintVersion == m.Idempotency.WithDefaultFingerprint().FingerprintVersion() {
		return m.fingerprintVersion
	}
	return a.FingerprintVersion
}
