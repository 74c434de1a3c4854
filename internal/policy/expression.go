package policy

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strings"
	"time"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/expr/canonical"
	"github.com/protoguard/protoguard/internal/ground/ipaddr"
)

// expression is one CEL expression, compiled for one method.
type expression struct {
	source      string
	rule, field string
	shape       shape
	// direct is used if it is set, and program otherwise.
	direct  *direct
	program cel.Program
	// ipv6Bits is the length of the prefix that an IPv6 client_ip stands for
	// in a key. It is zero elsewhere.
	ipv6Bits int
	// networkOnly ignores an embedded IPv4 address, as stored idempotency records do.
	networkOnly   bool
	readsClientIP bool
	unknown       canonical.Unknown
	inputs        Inputs
	// valueFromVars says that the result depends on vars and on nothing that the caller
	// sends. partsFromVars says so of each node, by its ID.
	valueFromVars bool
	partsFromVars map[int64]bool
	// lastSent makes response a stream's last message, whatever its status.
	lastSent bool
	// The method's empty messages.
	request, response protoreflect.Message
}

var errWrongMessage = errors.New("the message is not of the method's type")

func (e *expression) fail(reason string) error {
	return &EvalError{Rule: e.rule, Field: e.field, Reason: reason, MalformedVar: e.valueFromVars}
}

// wrap makes an EvalError of one of this package's errors, none of which quotes
// a value. limit is the size that errTooLarge refers to.
func (e *expression) wrap(err error, limit int) error {
	if errors.Is(err, errTooLarge) {
		return e.fail(fmt.Sprintf("the value is larger than %d MiB", limit>>20))
	}
	if failed, ok := errors.AsType[*EvalError](err); ok {
		return failed
	}
	if part, ok := errors.AsType[*partError](err); ok {
		return &EvalError{Rule: e.rule, Field: e.field, Reason: err.Error(), MalformedVar: part.fromVars}
	}
	return e.fail(err.Error())
}

func (e *expression) boolean(call Call) (bool, error) {
	if e.direct != nil {
		v, err := e.direct.value(e, call)
		if err != nil {
			return false, e.wrap(err, 0)
		}
		return v.Bool(), nil
	}
	v, err := e.evalCEL(call)
	if err != nil {
		return false, e.wrap(err, 0)
	}
	result, ok := v.(types.Bool)
	if !ok {
		return false, e.fail("the value is not a bool")
	}
	return bool(result), nil
}

// units evaluates a cost or a count. What exceeds an int64 is cut down to it.
func (e *expression) units(call Call) (int64, error) {
	n, err := e.integer(call)
	if err != nil {
		return 0, e.wrap(err, 0)
	}
	if n < 0 {
		return 0, e.fail("the value is negative")
	}
	return n, nil
}

func (e *expression) integer(call Call) (int64, error) {
	if e.direct != nil {
		v, err := e.direct.value(e, call)
		if err != nil {
			return 0, err
		}
		return asInteger(e.direct.kind, v), nil
	}
	v, err := e.evalCEL(call)
	if err != nil {
		return 0, err
	}
	switch n := v.(type) {
	case types.Int:
		return int64(n), nil
	case types.Uint:
		return int64(min(n, math.MaxInt64)), nil
	case types.Double:
		// Numbers in a google.protobuf.Struct are all doubles.
		if f := float64(n); f == math.Trunc(f) {
			return int64(max(-1, min(f, maxUnits+1))), nil
		}
	}
	return 0, errors.New("the value is not an integer")
}

// timestamp evaluates the end of a period.
func (e *expression) timestamp(call Call) (time.Time, error) {
	t, err := e.time(call)
	if err != nil {
		return time.Time{}, e.wrap(err, 0)
	}
	// An unset Timestamp reads as 1970, and Go's zero Time as the year 1.
	if t.Unix() <= 0 {
		return time.Time{}, e.fail("the time is unset")
	}
	return t, nil
}

func (e *expression) time(call Call) (time.Time, error) {
	if e.direct != nil { // a string, since direct leaves timestamps to CEL
		v, err := e.direct.value(e, call)
		if err != nil {
			return time.Time{}, err
		}
		return parseTime(v.String())
	}
	v, err := e.evalCEL(call)
	if err != nil {
		return time.Time{}, err
	}
	switch v := v.(type) {
	case types.Timestamp:
		return v.Time, nil
	case types.String:
		return parseTime(string(v))
	case types.Null:
		return time.Time{}, nil
	}
	return time.Time{}, errors.New("the value is neither a timestamp nor a string")
}

func parseTime(text string) (time.Time, error) {
	if text = strings.TrimSpace(text); text == "" {
		return time.Time{}, errors.New("the value is empty")
	}
	// RFC 3339 allows small letters, and a space for the T. Go's layout does not.
	t, err := time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(text, " ", "T", 1)))
	if err != nil {
		return time.Time{}, errors.New("the value is not a time in RFC 3339, such as 2030-01-31T00:00:00Z")
	}
	return t, nil
}

// The methods below read the variables, for CEL and for direct alike.

func (e *expression) readRequest(call Call) (protoreflect.Message, error) {
	return orEmpty(call.Request(), e.request)
}

func (e *expression) readResponse(call Call) (protoreflect.Message, error) {
	if status, _ := call.Status(); code.Code(status) != code.Code_OK && !e.lastSent {
		return e.response, nil
	}
	return orEmpty(call.Response(), e.response)
}

func orEmpty(message proto.Message, empty protoreflect.Message) (protoreflect.Message, error) {
	if message == nil {
		return empty, nil
	}
	m := message.ProtoReflect()
	if !m.IsValid() {
		return empty, nil
	}
	if got, want := m.Descriptor(), empty.Descriptor(); got != want && got.FullName() != want.FullName() {
		return nil, errWrongMessage
	}
	return m, nil
}

func (e *expression) readVar(call Call, name string) (string, error) {
	value, err := call.Var(name)
	if err != nil {
		return "", &EvalError{Rule: e.rule, Field: e.field, Reason: "vars." + name + " could not be computed", Err: err}
	}
	return value, nil
}

// appendIP appends the text of client_ip.
func (e *expression) appendIP(b []byte, addr netip.Addr) []byte {
	switch {
	case e.ipv6Bits == 0:
		return ipaddr.Canonical(addr).AppendTo(b)
	case e.networkOnly:
		return ipaddr.AppendNetwork(b, addr, e.ipv6Bits)
	default:
		return ipaddr.AppendKey(b, addr, e.ipv6Bits)
	}
}
