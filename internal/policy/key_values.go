package policy

import "github.com/protoguard/protoguard/internal/expr/canonical"

// KeyValues returns the values of the key's parts for a call, as [Rule.KeyFromText]
// reads them. An enum is in decimal. A list, a map or a message is a digest in hexadecimal.
func (r *Rule) KeyValues(call Call) ([]string, error) {
	return r.key.values(func(_ int, part *expression) ([]byte, error) { return part.append(nil, call, maxKeyValue) })
}

// KeyValuesFromText returns what [Rule.KeyValues] would for the key that a person has
// written, who may have given an enum's name, or one address of a network.
func (r *Rule) KeyValuesFromText(values ...string) ([]string, error) {
	if _, err := r.KeyFromText(values...); err != nil {
		return nil, err
	}
	return r.key.values(func(i int, part *expression) ([]byte, error) {
		text, _ := part.addressFromText(values[i]) // checked above
		return part.part().appendText(nil, text)
	})
}

func (k key) values(encode func(i int, part *expression) ([]byte, error)) ([]string, error) {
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
