package answer

import (
	"maps"
	"slices"
	"strings"

	"github.com/protoguard/protoguard/internal/ground/keyhash"
)

// Credentials are what a caller has presented that may tell it from other callers.
type Credentials struct {
	// Cookies are kept apart, since strangers may well send the same ones: a language, a consent.
	Cookies, Others []string
}

// Anonymous is the caller of a call whose scope names nobody. Strangers who send the same
// key then share a record, and only their credentials tell them apart.
//
// The credentials are stored in the answer. If they were part of the key or the fingerprint,
// a retry with a refreshed token would miss the record or be told to take a new key, and
// either way the handler would run again.
type Anonymous struct {
	// NeedsOwner says that the scope names someone, and nothing shows that the caller is that one.
	// An answer without an owner was then given to an authenticated caller, and is withheld.
	NeedsOwner bool

	digest string
	// ownsCookies says that the caller has credentials other than cookies. Only those
	// identify it well enough to be handed a stored session.
	ownsCookies bool
}

// NewAnonymous returns the caller who sent key to method.
func NewAnonymous(method, key string, c Credentials) *Anonymous {
	// With the key as salt, the store does not show which records are one caller's.
	digest := keyhash.Sum(slices.Concat([]string{method, key}, c.Others, c.Cookies)...)
	return &Anonymous{digest: digest.String(), ownsCookies: len(c.Others) > 0}
}

// Own marks an answer, before it is stored, as this caller's.
func (a *Anonymous) Own(answer *Answer) { answer.SetCredentials(a.digest) }

// MayRead reports whether the caller may have a stored answer, and removes the cookies that
// it may not have. A nil caller has a scope of its own, and may read all of it. An answer from
// an operator or an earlier release has no owner, and anyone may read it without its cookies.
func (a *Anonymous) MayRead(stored *Answer) bool {
	owner := stored.TakeCredentials()
	if a == nil {
		return true
	}
	if owner == "" || !a.ownsCookies {
		stored.DropCookies()
	}
	return owner == "" && !a.NeedsOwner || owner == a.digest
}

// credentialsKey is where an answer's Header has the digest of its caller's
// credentials. No transport sends this name.
const credentialsKey = ":credentials"

// SetCredentials records whose answer it is, where the key's scope does not say.
func (a *Answer) SetCredentials(digest string) {
	header := map[string][]string{credentialsKey: {digest}}
	maps.Copy(header, a.Header) // which the transport may yet send
	a.Header = header
}

// TakeCredentials removes and returns what [Answer.SetCredentials] recorded, or "".
func (a *Answer) TakeCredentials() string {
	defer delete(a.Header, credentialsKey)
	return strings.Join(a.Header[credentialsKey], "")
}

// DropCookies removes Set-Cookie, also from the "Name: value" lines that transports
// keep under names with a leading colon.
func (a *Answer) DropCookies() {
	setsCookie := func(line string) bool {
		name, _, _ := strings.Cut(line, ": ")
		return strings.Contains(strings.ToLower(name), "set-cookie")
	}
	for _, md := range []map[string][]string{a.Header, a.Trailer} {
		for name, values := range md {
			if setsCookie(name) {
				delete(md, name)
			} else if strings.HasPrefix(name, ":") && name != BodyKey {
				md[name] = slices.DeleteFunc(values, setsCookie)
			}
		}
	}
}
