package canonical

import "encoding/binary"

// Scalars returns the [Scalar] of each value in a sequence. It reports false if one is
// a digest, a list, a map, a message or null, and if b is damaged.
func Scalars(b []byte) (texts []string, ok bool) {
	for len(b) > 0 {
		n := scalarSize(b)
		if n == 0 || n > len(b) {
			return nil, false
		}
		texts, b = append(texts, Scalar(b[:n])), b[n:]
	}
	return texts, true
}

// scalarSize returns the length of the scalar that b begins with, or 0.
func scalarSize(b []byte) int {
	switch b[0] {
	case tagFalse, tagTrue, tagNaN:
		return 1
	case tagFloat:
		return 1 + 8
	}
	first, n := binary.Uvarint(b[1:])
	if n <= 0 {
		return 0
	}
	switch b[0] {
	case tagNatural, tagNegative, tagDuration:
		return 1 + n
	case tagString, tagBytes:
		return 1 + n + int(min(first, uint64(len(b))))
	case tagTime:
		if _, nanos := binary.Uvarint(b[1+n:]); nanos > 0 {
			return 1 + n + nanos
		}
	}
	return 0
}
