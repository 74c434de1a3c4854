// Package keyhash turns callers' values into fixed-size identifiers, so that no
// store ever holds a value and no value decides a key's size or hash tag.
package keyhash

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
)

// An ID is the first half of a SHA-256 sum.
type ID [16]byte

// Sum hashes the parts, each behind its length, so that ("ab", "c") and
// ("a", "bc") differ. The result is part of every stored format.
func Sum(parts ...string) ID {
	buf := make([]byte, 0, 192) // on the stack for ordinary keys
	for _, part := range parts {
		buf = binary.AppendUvarint(buf, uint64(len(part)))
		buf = append(buf, part...)
	}
	sum := sha256.Sum256(buf)
	return ID(sum[:len(ID{})])
}

// Append appends the ID as 22 characters of base64url.
func (id ID) Append(dst []byte) []byte {
	return base64.RawURLEncoding.AppendEncode(dst, id[:])
}

// String returns the ID as 22 characters of base64url.
func (id ID) String() string {
	return string(id.Append(make([]byte, 0, 22)))
}
