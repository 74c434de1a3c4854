package engine

import (
	"slices"

	"github.com/protoguard/protoguard/internal/claims"
	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// Credentials are what a caller has presented that may tell it from others.
type Credentials struct {
	// Cookies are apart, since strangers may well send the same: a language, a consent.
	Cookies, Others []string
}

// An anonymous call has a scope that names nobody, so strangers may share its record.
// Their credentials are then all that tells them apart. Those go into the answer and
// not into the key or the fingerprint: a retry with a refreshed token would miss the
// record, or be told to take a new key, and either way run again.
type anonymous struct {
	digest string
	// ownsCookies says that equal credentials prove the same caller well enough to hand over a session.
	ownsCookies bool
}

// newAnonymous reads the credentials before the handler, which may remove them.
func (c *call) newAnonymous(req claims.Request) *anonymous {
	credentials := c.method.engine.config.Credentials(c.Context, c.transport)
	// With the key as salt, the store does not show which records are one caller's.
	digest := keyhash.Sum(slices.Concat([]string{req.Name, req.Key}, credentials.Others, credentials.Cookies)...)
	return &anonymous{digest: digest.String(), ownsCookies: len(credentials.Others) > 0}
}

// mayRead reports whether the caller may have a stored answer, and takes from it
// the cookies that the caller may not. An operator's answer, like an earlier release's,
// names no credentials.
func (a *anonymous) mayRead(stored *answer.Answer) bool {
	owner := stored.TakeCredentials()
	if a == nil {
		return true
	}
	if owner == "" || !a.ownsCookies {
		stored.DropCookies()
	}
	return owner == "" || owner == a.digest
}
