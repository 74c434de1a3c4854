// Package policy compiles the protoguard options in protobuf descriptors, and policy
// files, into one plan for each method. A plan evaluates its rules for a call.
// Everything that [Compile] returns is safe for concurrent use, and must not be modified.
//
// Keys are opaque strings that may hold callers' values: hash them before they
// are stored or shown. Equal values give equal keys in every method.
package policy

import (
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/rules"
)

// Config says which services to compile and what their rules may refer to.
type Config struct {
	// Services holds full service names. Empty means every service.
	Services []string
	// PolicyFiles add levels after those of the .proto files, each file after the
	// one before it.
	PolicyFiles []rules.PolicyFile
	// Vars holds the names that expressions may read from vars.
	Vars []string
	// The store names that each kind of rule may use, besides "memory".
	RateLimitStores, IdempotencyStores, LockStores []string
	// Handlers holds the names that on_reject may use.
	Handlers []string
	// HasUser says that the server identifies users.
	HasUser bool
	// ProxiesUnknown says that the server was not told which proxies stand before
	// it, if any. Reading client_ip is then a mistake.
	ProxiesUnknown bool
	// IPv6Prefix is how many bits of an IPv6 client_ip count in a key. Zero
	// means 64.
	IPv6Prefix int
	// Offline accepts user and any var, store or handler. It is for tools, which
	// cannot see what a server registers.
	Offline bool
}

// Set holds the plans of all methods that have rules.
type Set struct {
	byMethod map[string]*Plan
	plans    []*Plan
}

// Plan returns the plan for a method such as "/shop.v1.Orders/Create", or nil
// if no rule applies to it.
func (s *Set) Plan(fullMethod string) *Plan { return s.byMethod[fullMethod] }

// Plans returns every plan, by service name and then in order of declaration.
func (s *Set) Plans() []*Plan { return s.plans }

// Plan is the rules that apply to one method, after inheritance.
type Plan struct {
	// FullMethod has the form "/shop.v1.Orders/Create".
	FullMethod string
	Method     protoreflect.MethodDescriptor
	// Sheds is sorted by name.
	Sheds []*Shed
	// RateLimits is in order of declaration, outer levels first.
	RateLimits []*RateLimit
	// Idempotency is nil if there is none, as on every stream.
	Idempotency *Idempotency
	// Locks is in the order in which they are taken: those with a key first, and then by name.
	Locks []*Lock
	// Reads covers the rules that are decided once for a call: all but those
	// with EachMessage. With Reads.Request, a stream's rules need its first message.
	Reads Reads
	// Headers holds the names, in lower case, that expressions read from metadata. It
	// leaves out those that are computed, and those of shadow rules.
	Headers []string
	// Vars holds the names that expressions read from vars.
	Vars []string
	// Inherits says that some rule would also apply to a method that is added to the service.
	Inherits bool
}

// Reads says which of a call's costlier parts some expressions use.
type Reads struct {
	Request, Vars, Response bool
}

func (r Reads) and(other Reads) Reads {
	return Reads{r.Request || other.Request, r.Vars || other.Vars, r.Response || other.Response}
}

// Level is where a rule was declared, seen from the method that it applies to.
type Level string

// The levels, from the farthest to the nearest.
const (
	LevelFile    Level = "file"
	LevelBase    Level = "base" // a service that the method's service extends
	LevelService Level = "service"
	LevelMethod  Level = "method"
	LevelEntry   Level = "entry" // in a policy file
)
