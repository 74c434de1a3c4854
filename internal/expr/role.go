package expr

import (
	"cel.dev/cel-go/common/types"

	"github.com/protoguard/protoguard/internal/expr/canonical"
)

// A Role is what an expression is for.
type Role struct {
	// kinds are the kinds of value that it may give, and want names them. None means any.
	want  string
	kinds []types.Kind
	// outcome lets it read response and status.
	outcome bool
	// eachElement says that the value is a list, and that each element makes a key.
	eachElement bool
	address     addressForm
	unknown     canonical.Unknown
}

// addressForm is how an IPv6 client_ip is written.
type addressForm uint8

const (
	wholeAddress addressForm = iota
	// callerKey is its network, or the IPv4 address that it stands for.
	callerKey
	// networkOnly is always its network, as stored idempotency records have it.
	networkOnly
)

// The roles.
var (
	// StateKey is a part of the key of a counter or a lock. It ignores unknown fields,
	// or a caller could get a counter of its own by adding one.
	StateKey = Role{address: callerKey, unknown: canonical.DropUnknown}
	// StateKeys is a list of such parts.
	StateKeys = Role{
		want: "a list", kinds: []types.Kind{types.ListKind, types.DynKind},
		eachElement: true, address: callerKey, unknown: canonical.DropUnknown,
	}
	// RecordKey is a part of an idempotency key, scope or fingerprint.
	RecordKey = Role{address: networkOnly}

	Condition      = Role{want: "a bool", kinds: []types.Kind{types.BoolKind, types.DynKind}}
	Units          = Role{want: "an integer", kinds: []types.Kind{types.IntKind, types.UintKind, types.DynKind}}
	Time           = Role{want: "a timestamp or a string in RFC 3339", kinds: []types.Kind{types.TimestampKind, types.StringKind, types.DynKind}}
	AllowlistValue = Role{want: "a string, bytes, a number, an enum or a bool", kinds: []types.Kind{
		types.StringKind, types.BytesKind, types.IntKind, types.UintKind, types.DoubleKind, types.BoolKind,
	}}
)

// AfterHandler returns the role for an expression that may also read response and status.
func (r Role) AfterHandler() Role {
	r.outcome = true
	return r
}
