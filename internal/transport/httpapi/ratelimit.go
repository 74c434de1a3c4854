package httpapi

import (
	"fmt"
	"net/http"
	"strings"
)

// Fields names every response header that a guard writes.
var Fields = []string{
	"Retry-After", "Idempotency-Replayed", "RateLimit", "RateLimit-Policy",
	"RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset",
}

// A Limit is a quota policy and its state. Times are in seconds.
type Limit struct {
	ID    string
	Quota int64
	// Window is zero where it has no fixed length in whole seconds.
	Window int64
	// Available is negative if it is not known.
	Available, EffectiveWindow int64
}

// maxInteger is the largest that a structured field holds.
const maxInteger = 999_999_999_999_999

// SetRateLimit writes RateLimit-Policy and RateLimit as in
// draft-ietf-httpapi-ratelimit-headers-12. Up to draft 11, a and w were called r
// and t. Readers ignore parameters that they do not know, so both pairs are sent.
func SetRateLimit(h http.Header, limits []Limit) {
	var policies, states []string
	seen := map[string]int{}
	for _, l := range limits {
		id := PolicyID(l.ID)
		folded := strings.ToLower(id) // as readers compare them
		if seen[folded]++; seen[folded] > 1 {
			id = fmt.Sprintf("%s#%d", id, seen[folded])
		}
		policy := fmt.Sprintf(`"%s";q=%d`, id, min(l.Quota, maxInteger))
		if l.Window > 0 {
			policy += fmt.Sprintf(";w=%d", l.Window)
		}
		policies = append(policies, policy)
		if l.Available >= 0 {
			states = append(states, fmt.Sprintf(`"%s";a=%d;w=%d;r=%[2]d;t=%[3]d`, id, min(l.Available, maxInteger), l.EffectiveWindow))
		}
	}
	if len(policies) > 0 {
		h.Set("RateLimit-Policy", strings.Join(policies, ", "))
	}
	if len(states) > 0 {
		h.Set("RateLimit", strings.Join(states, ", "))
	}
}

// PolicyID percent-encodes what a String cannot hold as it is, so that any rule's name stays text.
func PolicyID(name string) string {
	var id strings.Builder
	for _, c := range []byte(name) {
		if Unprintable(rune(c)) || strings.IndexByte(`"\%#`, c) >= 0 {
			fmt.Fprintf(&id, "%%%02X", c)
		} else {
			id.WriteByte(c)
		}
	}
	return id.String()
}
