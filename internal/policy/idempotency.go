package policy

import (
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/expr/canonical"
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

	scope, fingerprint key
	storeIf            *expression
}

// Key returns the call's key, or "" if every part of it is empty.
func (i *Idempotency) Key(call Call) (string, error) {
	key, _, err := i.KeyAndText(call)
	return key, err
}

// KeyText returns the key in a form for people and other services: the caller's
// own value if the key is one string or integer, else a digest in hexadecimal.
func (i *Idempotency) KeyText(call Call) (string, error) {
	_, text, err := i.KeyAndText(call)
	return text, err
}

// KeyAndText returns both from one evaluation.
func (i *Idempotency) KeyAndText(call Call) (key, text string, err error) {
	// The text comes from the whole values, since the key shortens long ones.
	whole, short := make([]byte, 0, keyBuffer), make([]byte, 0, keyBuffer)
	for _, part := range i.key {
		start := len(whole)
		if whole, err = part.append(whole, call, maxKeyValue); err != nil {
			return "", "", err
		}
		short = canonical.Shorten(append(short, whole[start:]...), len(short))
	}
	if canonical.IsEmpty(short) {
		short = nil
	}
	return string(short), canonical.Text(whole), nil
}

// Scope returns whose key it is.
func (i *Idempotency) Scope(call Call) (string, error) { return i.scope.build(call) }

// ScopeFromText is [Rule.KeyFromText] for the scope. A constant scope needs no
// values. Nor does user, which is then the anonymous caller.
func (i *Idempotency) ScopeFromText(values ...string) (string, error) {
	switch {
	case len(values) > 0:
	case i.scope.isConstant():
		return i.scope.build(nil)
	case slices.Equal(i.ScopeSource, []string{"user"}):
		values = []string{""}
	}
	return i.scope.fromText(values)
}

// Fingerprint returns what a retry must repeat: a version byte and a SHA-256
// digest. Take it before the handler, which may change the request.
func (i *Idempotency) Fingerprint(call Call) (string, error) {
	var buffer [keyBuffer]byte
	parts, err := i.fingerprint.append(buffer[:0], call, maxFingerprintValue)
	if err != nil {
		return "", err
	}
	sum := sha256.Sum256(parts)
	return fingerprintVersion + string(sum[:]), nil
}

// FingerprintVersion identifies the fingerprint's expressions, and is never zero.
// Fingerprints of different versions say nothing about each other.
func (i *Idempotency) FingerprintVersion() uint32 {
	parts := []string{fingerprintVersion}
	if !i.fingerprint.isWholeRequest() {
		parts = append(parts, i.fingerprint.sources()...)
	}
	sum := keyhash.Sum(parts...)
	return max(binary.BigEndian.Uint32(sum[:]), 1)
}

// WithDefaultFingerprint returns the rule as it would be without the option fingerprint.
func (i *Idempotency) WithDefaultFingerprint() *Idempotency {
	first, rule := i.fingerprint[0], *i
	rule.fingerprint = key{{
		source: "request", rule: first.rule, field: first.field, request: first.request,
		direct: &direct{source: fromRequest, kind: protoreflect.MessageKind},
	}}
	return &rule
}

func (k key) isWholeRequest() bool {
	d := k[0].direct
	return len(k) == 1 && d != nil && d.source == fromRequest && len(d.path) == 0
}

// HasStoreIf reports whether the rule sets store_if. Only then does a false
// [Idempotency.StoreIf] say that the call had no effect.
func (i *Idempotency) HasStoreIf() bool { return i.storeIf != nil }

// StoreIf reports whether a finished call's result is kept. With an error it
// returns true, because the call may have had its effect. By default it is false
// for the codes that invite a retry, which are no final answer.
func (i *Idempotency) StoreIf(call Call) (bool, error) {
	if i.storeIf != nil {
		store, err := i.storeIf.boolean(call)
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
