package answer

import (
	"maps"
	"slices"
	"strings"
)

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
