package policy

import (
	"errors"
	"fmt"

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

// key is the parts of a key, a scope or a fingerprint.
type key []*expression

func (k key) build(call Call) (string, error) {
	var buffer [keyBuffer]byte
	b, err := k.append(buffer[:0], call, maxKeyValue)
	if err != nil {
		return "", err
	}
	return string(b), nil
}

func (k key) append(b []byte, call Call, limit int) (_ []byte, err error) {
	for _, part := range k {
		start := len(b)
		if b, err = part.append(b, call, limit); err != nil {
			return nil, err
		}
		b = canonical.Shorten(b, start)
	}
	return b, nil
}

// dropUnknown keeps a caller from getting a counter or a lock of its own by adding a field.
func (k key) dropUnknown() {
	for _, part := range k {
		if part != nil {
			part.unknown = canonical.DropUnknown
		}
	}
}

func (k key) sources() []string {
	var sources []string
	for _, part := range k {
		if part != nil {
			sources = append(sources, part.source)
		}
	}
	return sources
}

// append encodes the expression's value, which may take up to limit bytes.
func (e *expression) append(b []byte, call Call, limit int) (_ []byte, err error) {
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
func (e *expression) elementKeys(prefix string, call Call) (map[string]string, error) {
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

func (e *expression) elements(call Call) (count int, appendElement func([]byte, int) ([]byte, error), err error) {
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
