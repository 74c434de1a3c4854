package expr

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"cel.dev/cel-go/common/types/traits"

	"github.com/protoguard/protoguard/internal/expr/canonical"
)

const (
	// The most bytes in one part, once encoded. A message counts as its digest.
	maxKeyValue         = 1 << 20
	maxFingerprintValue = 64 << 20
	maxForEach          = 1000
	// keyBuffer is what a key may take before it leaves the stack.
	keyBuffer = 256
)

var (
	errTooLarge = errors.New("the value is too large")
	errTooMany  = fmt.Errorf("the list has more than %d elements", maxForEach)
)

// A Key is the parts of a key, a scope or a fingerprint. What it builds may hold callers'
// values, so hash that before it is stored or shown. Equal values give equal keys in every method.
type Key []*Expression

// Build returns the call's key.
func (k Key) Build(call Call) (string, error) {
	var buffer [keyBuffer]byte
	b, err := k.append(buffer[:0], call, maxKeyValue)
	if err != nil {
		return "", err
	}
	return string(b), nil
}

// BuildWithText returns the call's key, or "" if every part of it is empty. text is the key for
// people and other services: the value itself if that is one string or integer, else a digest.
func (k Key) BuildWithText(call Call) (key, text string, err error) {
	// The text comes from the whole values, since the key shortens long ones.
	whole, short := make([]byte, 0, keyBuffer), make([]byte, 0, keyBuffer)
	for _, part := range k {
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

// BuildEach is for a Key whose last part has the role [StateKeys]. It returns a key for each
// element of that list, mapped to the element's text.
func (k Key) BuildEach(call Call) (map[string]string, error) {
	last := len(k) - 1
	prefix, err := k[:last].Build(call)
	if err != nil {
		return nil, err
	}
	return k[last].elementKeys(prefix, call)
}

// Digest returns the SHA-256 of the parts, which may be larger than those of a key.
func (k Key) Digest(call Call) (sum [sha256.Size]byte, _ error) {
	var buffer [keyBuffer]byte
	parts, err := k.append(buffer[:0], call, maxFingerprintValue)
	if err != nil {
		return sum, err
	}
	return sha256.Sum256(parts), nil
}

// IsConstant reports whether every part is.
func (k Key) IsConstant() bool {
	return !slices.ContainsFunc(k, func(e *Expression) bool { return !e.IsConstant() })
}

// IsWholeRequest reports whether the only part is request.
func (k Key) IsWholeRequest() bool {
	d := k[0].direct
	return len(k) == 1 && d != nil && d.source == fromRequest && len(d.path) == 0
}

// NamesNobody reports whether built, which k has built for the call, fails to say who is calling.
// That is so if it is empty, if k reads user and the call has none, or if k mixes constants with
// other parts and those are all empty. A constant alone is a name that all callers share on purpose.
func (k Key) NamesNobody(call Call, built string) bool {
	if canonical.IsEmpty([]byte(built)) || slices.ContainsFunc(k, func(e *Expression) bool { return e.inputs.User }) && call.User() == "" {
		return true
	}
	if k.IsConstant() || !slices.ContainsFunc(k, (*Expression).IsConstant) {
		return false
	}
	var buffer [keyBuffer]byte
	for _, part := range k {
		if part.IsConstant() {
			continue
		}
		if value, err := part.append(buffer[:0], call, maxKeyValue); err == nil && !canonical.IsEmpty(value) {
			return false
		}
	}
	return true
}

func (k Key) append(b []byte, call Call, limit int) (_ []byte, err error) {
	for _, part := range k {
		start := len(b)
		if b, err = part.append(b, call, limit); err != nil {
			return nil, err
		}
		b = canonical.Shorten(b, start)
	}
	return b, nil
}

// Sources returns the text of each part.
func (k Key) Sources() []string {
	var sources []string
	for _, part := range k {
		if part != nil {
			sources = append(sources, part.source.Text)
		}
	}
	return sources
}

// append encodes the expression's value, which may take up to limit bytes.
func (e *Expression) append(b []byte, call Call, limit int) (_ []byte, err error) {
	start := len(b)
	if e.direct != nil {
		b, err = e.direct.append(b, e, call)
	} else {
		var encoded []byte
		encoded, err = e.encodeCEL(call, limit)
		b = append(b, encoded...)
	}
	if err == nil && len(b)-start > limit {
		err = errTooLarge
	}
	if err != nil {
		return nil, e.wrap(err, limit)
	}
	return b, nil
}

// elementKeys returns prefix followed by each element of the expression's list,
// encoded as a key's part would be, and maps each to the element's text.
func (e *Expression) elementKeys(prefix string, call Call) (map[string]string, error) {
	count, appendElement, err := e.elements(call)
	if err == nil && count > maxForEach {
		err = errTooMany
	}
	if err != nil {
		return nil, e.wrap(err, maxKeyValue)
	}
	keys := make(map[string]string, count)
	b := append(make([]byte, 0, keyBuffer), prefix...)
	for i := range count {
		b, err = appendElement(b[:len(prefix)], i)
		if err == nil && len(b)-len(prefix) > maxKeyValue {
			err = errTooLarge
		}
		if err != nil {
			return nil, e.wrap(err, maxKeyValue)
		}
		label := canonical.Text(b[len(prefix):])
		keys[string(canonical.Shorten(b, len(prefix)))] = label
	}
	return keys, nil
}

func (e *Expression) elements(call Call) (count int, appendElement func([]byte, int) ([]byte, error), err error) {
	switch d := e.direct; {
	case d != nil && d.source == fromList:
		return len(d.operands), func(b []byte, i int) ([]byte, error) { return d.operands[i].append(b, e, call) }, nil
	case d != nil:
		v, err := d.value(e, call)
		if err != nil {
			return 0, nil, err
		}
		list := v.List()
		return list.Len(), func(b []byte, i int) ([]byte, error) {
			return canonical.AppendSingle(b, d.kind, list.Get(i), e.unknown)
		}, nil
	}
	v, err := e.evalCEL(call)
	if err != nil {
		return 0, nil, err
	}
	list, ok := v.(traits.Lister)
	if !ok {
		return 0, nil, errors.New("the value is not a list")
	}
	encoder := celEncoder{unknown: e.unknown}
	return size(list), func(b []byte, i int) ([]byte, error) {
		return encoder.append(b, at(list, i), len(b)+maxKeyValue, 0)
	}, nil
}
