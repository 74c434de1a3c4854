package policy

import (
	"encoding/binary"
	"slices"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/protoguard/protoguard/internal/expr"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// fingerprintVersion changes whenever the canonical encoding does.
const fingerprintVersion = "\x01"

// Idempotency is a compiled protoguard.v1.Idempotency, with its defaults filled
// in. Its keys do not include the method.
type Idempotency struct {
	Rule
	Required, RerunAbandoned bool
	// Wait is zero only for "0s": do not wait.
	TTL, Wait, Timeout, Lease time.Duration
	// ScopeSource holds the expressions of the scope's parts. By default that is
	// user, whose value is "" for an anonymous caller.
	ScopeSource []string

	scope, fingerprint expr.Key
	wholeRequest       expr.Key // the default fingerprint
	storeIf            *expr.Expression
}

// KeyAndText returns the call's key, or "" if every part of it is empty. text is the key for
// people and other services: the caller's own value if that is one string or integer, else a
// digest in hexadecimal.
func (i *Idempotency) KeyAndText(call expr.Call) (key, text string, err error) {
	return i.key.BuildWithText(call)
}

// Scope returns whose key it is.
func (i *Idempotency) Scope(call expr.Call) (string, error) { return i.scope.Build(call) }

// ScopeParts describes each of ScopeSource.
func (i *Idempotency) ScopeParts() []expr.KeyPart { return i.scope.Parts() }

// Anonymous reports whether scope, the call's [Idempotency.Scope], does not say who is calling.
func (i *Idempotency) Anonymous(call expr.Call, scope string) bool {
	return i.scope.NamesNobody(call, scope)
}

// ScopeFromText is [Rule.KeyFromText] for the scope. A constant scope needs no
// values. Nor does user, which is then the anonymous caller.
func (i *Idempotency) ScopeFromText(values ...string) (string, error) {
	switch {
	case len(values) > 0:
	case i.scope.IsConstant():
		return i.scope.Build(nil)
	case slices.Equal(i.ScopeSource, []string{"user"}):
		values = []string{""}
	}
	return i.scope.FromText(values)
}

// Fingerprint returns what a retry must repeat: a version byte and a SHA-256
// digest. Take it before the handler, which may change the request.
func (i *Idempotency) Fingerprint(call expr.Call) (string, error) {
	sum, err := i.fingerprint.Digest(call)
	if err != nil {
		return "", err
	}
	return fingerprintVersion + string(sum[:]), nil
}

// FingerprintVersion identifies the fingerprint's expressions, and is never zero.
// Fingerprints of different versions say nothing about each other.
func (i *Idempotency) FingerprintVersion() uint32 {
	parts := []string{fingerprintVersion}
	if !i.fingerprint.IsWholeRequest() {
		parts = append(parts, i.fingerprint.Sources()...)
	}
	sum := keyhash.Sum(parts...)
	return max(binary.BigEndian.Uint32(sum[:]), 1)
}

// WithDefaultFingerprint returns the rule as it would be without the option fingerprint.
func (i *Idempotency) WithDefaultFingerprint() *Idempotency {
	rule := *i
	rule.fingerprint = i.wholeRequest
	return &rule
}

// FingerprintsWholeRequest reports whether the fingerprint is the default, which no option has narrowed.
func (i *Idempotency) FingerprintsWholeRequest() bool { return i.fingerprint.IsWholeRequest() }

// LateInputs returns what store_if reads. The handler, which runs before it, could change that.
func (i *Idempotency) LateInputs() expr.Inputs { return expr.InputsOf(i.storeIf) }

// HasStoreIf reports whether the rule sets store_if. Only then does a false
// [Idempotency.StoreIf] say that the call had no effect.
func (i *Idempotency) HasStoreIf() bool { return i.storeIf != nil }

// StoreIf reports whether a finished call's result is kept. With an error it
// returns true, because the call may have had its effect. By default it is false
// for the codes that invite a retry, which are no final answer.
func (i *Idempotency) StoreIf(call expr.Call) (bool, error) {
	if i.storeIf != nil {
		store, err := i.storeIf.Bool(call)
		return store || err != nil, err
	}
	switch status, _ := call.Status(); code.Code(status) {
	case code.Code_UNAVAILABLE, code.Code_ABORTED, code.Code_RESOURCE_EXHAUSTED,
		code.Code_UNAUTHENTICATED, code.Code_PERMISSION_DENIED:
		return false, nil
	default:
		return true, nil
	}
}
