// Package canonical encodes values so that equal values, and only those, have
// equal encodings, in every build. Each encoding starts with a tag and says
// where it ends, so a sequence of them has one reading.
//
// Hashes of these bytes are stored. Changing them resets every counter and
// turns away every retry in flight.
package canonical

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"math"
	"slices"
	"strconv"
	"time"
)

const (
	tagNull         = '0'
	tagFalse        = 'f'
	tagTrue         = 't'
	tagNatural      = 'i'
	tagNegative     = 'n'
	tagFloat        = 'd'
	tagNaN          = 'N'
	tagString       = 's'
	tagBytes        = 'b'
	tagTime         = 'T'
	tagDuration     = 'D'
	tagList         = 'l'
	tagMap          = 'm'
	tagMessage      = 'M'
	tagEmptyMessage = 'E'
	tagDigest       = 'H'
)

// maxVerbatim is the longest encoding that Shorten leaves alone.
const maxVerbatim = 128

// AppendNull appends null.
func AppendNull(b []byte) []byte { return append(b, tagNull) }

// AppendBool appends v.
func AppendBool(b []byte, v bool) []byte {
	if v {
		return append(b, tagTrue)
	}
	return append(b, tagFalse)
}

// AppendUint appends v. A number has one encoding, whatever its type.
func AppendUint(b []byte, v uint64) []byte {
	return binary.AppendUvarint(append(b, tagNatural), v)
}

// AppendInt appends v.
func AppendInt(b []byte, v int64) []byte {
	if v >= 0 {
		return AppendUint(b, uint64(v))
	}
	return binary.AppendVarint(append(b, tagNegative), v)
}

// AppendFloat appends v. All NaNs are one value, and so are both zeros.
func AppendFloat(b []byte, v float64) []byte {
	whole := v == math.Trunc(v)
	switch {
	case math.IsNaN(v):
		return append(b, tagNaN)
	case whole && v >= 0 && v < 1<<64:
		return AppendUint(b, uint64(v))
	case whole && v < 0 && v >= math.MinInt64:
		return AppendInt(b, int64(v))
	}
	return binary.BigEndian.AppendUint64(append(b, tagFloat), math.Float64bits(v))
}

// AppendString appends v.
func AppendString[T string | []byte](b []byte, v T) []byte {
	return append(binary.AppendUvarint(append(b, tagString), uint64(len(v))), v...)
}

// AppendBytes appends v.
func AppendBytes(b, v []byte) []byte {
	return append(binary.AppendUvarint(append(b, tagBytes), uint64(len(v))), v...)
}

// AppendTime appends the instant v, whatever its zone.
func AppendTime(b []byte, v time.Time) []byte {
	return binary.AppendVarint(binary.AppendVarint(append(b, tagTime), v.Unix()), int64(v.Nanosecond()))
}

// AppendDuration appends v.
func AppendDuration(b []byte, v time.Duration) []byte {
	return binary.AppendVarint(append(b, tagDuration), int64(v))
}

// AppendList starts a list. The caller appends its n elements.
func AppendList(b []byte, n int) []byte {
	return binary.AppendUvarint(append(b, tagList), uint64(n))
}

// AppendMap appends a map. Each entry is an encoded key followed by an encoded
// value. It sorts entries.
func AppendMap(b []byte, entries [][]byte) []byte {
	slices.SortFunc(entries, bytes.Compare)
	b = binary.AppendUvarint(append(b, tagMap), uint64(len(entries)))
	for _, entry := range entries {
		b = append(b, entry...)
	}
	return b
}

// Shorten replaces the value at b[start:] with its digest, if it is long.
func Shorten(b []byte, start int) []byte {
	if len(b)-start <= maxVerbatim {
		return b
	}
	sum := sha256.Sum256(b[start:])
	return append(append(b[:start], tagDigest), sum[:]...)
}

// Text returns the single string or integer that b encodes, as a person would
// write it. For anything else it returns a digest in hexadecimal.
func Text(b []byte) string {
	if len(b) > 1 {
		natural, n := binary.Uvarint(b[1:])
		switch rest := b[1+max(n, 0):]; {
		case b[0] == tagString && natural == uint64(len(rest)):
			return string(rest)
		case b[0] == tagNatural && len(rest) == 0:
			return strconv.FormatUint(natural, 10)
		case b[0] == tagNegative && len(rest) == 0:
			negative, _ := binary.Varint(b[1:])
			return strconv.FormatInt(negative, 10)
		}
	}
	sum := sha256.Sum256(b)
	return hex.EncodeToString(sum[:16])
}

// Scalar is Text that also writes out bools, floats, bytes, times and durations.
func Scalar(b []byte) string {
	first, n := binary.Varint(b[1:])
	switch rest := b[1+max(n, 0):]; b[0] {
	case tagFalse, tagTrue:
		return strconv.FormatBool(b[0] == tagTrue)
	case tagNaN:
		return "NaN"
	case tagFloat:
		return strconv.FormatFloat(math.Float64frombits(binary.BigEndian.Uint64(b[1:])), 'g', -1, 64)
	case tagBytes:
		return base64.StdEncoding.EncodeToString(rest)
	case tagTime:
		nanos, _ := binary.Varint(rest)
		return time.Unix(first, nanos).UTC().Format(time.RFC3339Nano)
	case tagDuration:
		return time.Duration(first).String()
	default:
		return Text(b)
	}
}

// zeros holds what an unset field of each type reads as.
var zeros = [][]byte{
	{tagString, 0}, {tagBytes, 0}, {tagNatural, 0}, {tagFalse}, {tagNull},
	{tagEmptyMessage}, {tagMap, 0}, {tagTime, 0, 0}, {tagDuration, 0},
}

// IsEmpty reports whether b holds nothing but zero values and lists of them.
func IsEmpty(b []byte) bool {
next:
	for len(b) > 0 {
		if b[0] == tagList {
			_, n := binary.Uvarint(b[1:])
			b = b[1+n:]
			continue
		}
		for _, zero := range zeros {
			if bytes.HasPrefix(b, zero) {
				b = b[len(zero):]
				continue next
			}
		}
		return false
	}
	return true
}
