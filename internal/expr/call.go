// Package expr compiles the CEL expressions in rules, and evaluates them for a call.
//
// [Env.Compile] checks an expression against a method's messages and its [Role]. The
// commonest forms, such as a field of the request, are then evaluated without CEL. All
// others run in CEL, within the bounds of package budget. An [Expression] and a [Key] are
// safe for concurrent use.
package expr

import (
	"fmt"
	"net/netip"

	"google.golang.org/protobuf/proto"
)

// Call is what expressions read. Its methods are called only when needed, but
// possibly more than once, so the costly ones should remember their answer.
type Call interface {
	// Request returns the request. Nil stands for the empty message.
	Request() proto.Message
	// ClientIP returns the caller's address. The zero Addr reads as "".
	ClientIP() netip.Addr
	// User returns "" for an anonymous caller.
	User() string
	// Header returns the first value of a header, or "". The name is lower case.
	Header(name string) string
	// Var returns the value of one of Server.Vars.
	Var(name string) (string, error)
	// Response returns the response, or the last message that a stream sent. Nil
	// stands for the empty message. On a unary method it is ignored unless the status is OK.
	Response() proto.Message
	// Status returns the handler's gRPC status code and message.
	Status() (code uint32, message string)
}

// EvalError reports an expression that failed for one call. Every method that
// takes a [Call] fails with one. Its text holds no value from the call, so the
// caller may see it.
type EvalError struct {
	// Rule is the rule's name, and Field the option within it, such as "key[0]".
	Rule, Field string
	// Reason says what went wrong.
	Reason string
	// Err is the error from [Call.Var], if that was the cause.
	Err error
	// MalformedVar says that the value at fault came from vars, and not from the caller.
	MalformedVar bool
}

func (e *EvalError) Error() string {
	return fmt.Sprintf("rule %q: %s: %s", e.Rule, e.Field, e.Reason)
}

// Unwrap returns Err.
func (e *EvalError) Unwrap() error { return e.Err }
