package admin

import (
	"encoding/base64"
	"strings"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
	"github.com/protoguard/protoguard/internal/policy"
)

// A raw key ends in a checksum. Without one, a key that was cut short would be accepted, and name
// nobody.
const checksumSize = 3

// rawKey returns a rule's encoded key as text. Every encoding begins with a tag, so the text never
// begins with a dash and cannot be taken for a flag.
func rawKey(rule, key string) string {
	if key == "" {
		return ""
	}
	sum := keyhash.Sum(rule, key)
	return base64.RawURLEncoding.EncodeToString(append([]byte(key), sum[:checksumSize]...))
}

func withRawKey(matches []match[*policy.RateLimit], t Target) error {
	if len(t.Key) > 0 {
		return fail(ErrInvalid, "give either the values of a key or a raw key")
	}
	rule, typed := matches[0].rule.Name, strings.TrimSpace(t.RawKey)
	decoded, _ := base64.RawURLEncoding.DecodeString(typed) // the comparison finds any damage
	key := string(decoded[:max(len(decoded)-checksumSize, 0)])
	if key == "" || rawKey(rule, key) != typed {
		return fail(ErrInvalid, "%.100q is not a raw key of %q: copy it whole from that rule's top", t.RawKey, rule)
	}
	for i := range matches {
		matches[i].key = key
	}
	return nil
}
