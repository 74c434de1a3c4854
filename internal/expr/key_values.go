package expr

import "github.com/protoguard/protoguard/internal/expr/canonical"

// Values returns the values of the key's parts for a call, as [Key.FromText]
// reads them. An enum is in decimal. A list, a map or a message is a digest in hexadecimal.
func (k Key) Values(call Call) ([]string, error) {
	return k.encodeValues(func(_ int, part *Expression) ([]byte, error) { return part.append(nil, call, maxKeyValue) })
}

// ValuesFromText returns what [Key.Values] would for the key that a person has
// written, who may have given an enum's name, or one address of a network.
func (k Key) ValuesFromText(values ...string) ([]string, error) {
	if _, err := k.FromText(values); err != nil {
		return nil, err
	}
	return k.encodeValues(func(i int, part *Expression) ([]byte, error) {
		text, _ := part.addressFromText(values[i]) // checked above
		return part.shape.appendText(nil, text)
	})
}

func (k Key) encodeValues(encode func(i int, part *Expression) ([]byte, error)) ([]string, error) {
	values := make([]string, len(k))
	for i, part := range k {
		encoded, err := encode(i, part)
		if err != nil {
			return nil, err
		}
		values[i] = canonical.Scalar(encoded)
	}
	return values, nil
}

// A ValueSet holds values that an expression may have.
type ValueSet struct {
	of      *Expression
	encoded map[string]bool
}

// NewValueSet returns an empty set of the values of e.
func NewValueSet(e *Expression) *ValueSet { return &ValueSet{e, map[string]bool{}} }

// Add adds the value that text stands for.
func (s *ValueSet) Add(text string) error {
	value, err := s.of.shape.appendText(nil, text)
	if err == nil {
		s.encoded[string(value)] = true
	}
	return err
}

// Has reports whether the expression's value for the call is in the set.
func (s *ValueSet) Has(call Call) (bool, error) {
	var buffer [keyBuffer]byte
	value, err := s.of.append(buffer[:0], call, maxKeyValue)
	return err == nil && s.encoded[string(value)], err
}
