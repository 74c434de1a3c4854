package deployment

import (
	"cmp"
	"crypto/rand"
	"net/url"
	"strings"
)

// DefaultNamespace is that of a user who names none.
const DefaultNamespace = "pg"

// A Namespace begins every key of one service. It is escaped, so it holds no colon and no hash tag.
type Namespace string

// NewNamespace escapes a name as the user gave it.
func NewNamespace(name string) Namespace {
	return Namespace(url.QueryEscape(cmp.Or(strings.TrimSpace(name), DefaultNamespace)))
}

// Name returns the namespace as the user gave it.
func (n Namespace) Name() string {
	name, _ := url.QueryUnescape(string(n)) // NewNamespace escaped it
	return name
}

// Prefix returns "<namespace>:<kind>:<name>:". The name is escaped, so it can
// neither pass for another name nor hold a hash tag.
func (n Namespace) Prefix(kind, name string) string {
	return string(n) + ":" + kind + ":" + url.QueryEscape(name) + ":"
}

// SettingKey returns the key of something that a namespace has once. Its hash tag
// puts it in the slot of the overrides, with all the others.
func (n Namespace) SettingKey(name string) string {
	return n.Prefix("o1", name) + "{" + string(n) + ":o1:overrides}"
}

// NewReceiptKey returns a key that nothing else uses.
func (n Namespace) NewReceiptKey() string { return string(n) + ":t1:" + rand.Text()[:20] }

// Channel returns the channel that wakes waiters.
func (n Namespace) Channel() string { return string(n) + ":wake1" }
