package expr

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"

	"github.com/protoguard/protoguard/internal/expr/canonical"
)

// MaxUnits bounds counts, bursts and costs, which Redis's Lua must add exactly.
const MaxUnits = 1_000_000_000_000_000

// An Expression is one CEL expression, compiled for one method.
type Expression struct {
	source Source
	variables
	// direct is used if it is set, and program otherwise.
	direct  *direct
	program cel.Program

	// These say how its value becomes a part of a key.
	shape   shape
	unknown canonical.Unknown

	inputs Inputs
	// valueFromVars says that the result depends on vars, and on nothing that the caller
	// sends. partsFromVars says the same of each node, by its ID.
	valueFromVars bool
	partsFromVars map[int64]bool
}

// Source returns what the expression was compiled from.
func (e *Expression) Source() Source { return e.source }

// UsesCEL reports whether the expression is beyond direct evaluation.
func (e *Expression) UsesCEL() bool { return e.direct == nil }

// IsConstant reports whether the expression is a literal or a named constant.
// It can then be evaluated with a nil call.
func (e *Expression) IsConstant() bool { return e.direct != nil && e.direct.source == fromConstant }

// IsClientIP reports whether the expression is just client_ip.
func (e *Expression) IsClientIP() bool { return e.direct != nil && e.direct.source == fromClientIP }

// Fail returns an [*EvalError] of this expression.
func (e *Expression) Fail(reason string) error {
	return &EvalError{Rule: e.source.Rule, Field: e.source.Field, Reason: reason, MalformedVar: e.valueFromVars}
}

// wrap turns one of this package's errors into an EvalError. None of them quotes
// a value. limit is the size that errTooLarge refers to.
func (e *Expression) wrap(err error, limit int) error {
	if errors.Is(err, errTooLarge) {
		return e.Fail(fmt.Sprintf("the value is larger than %d MiB", limit>>20))
	}
	if failed, ok := errors.AsType[*EvalError](err); ok {
		return failed
	}
	if part, ok := errors.AsType[*partError](err); ok {
		return &EvalError{Rule: e.source.Rule, Field: e.source.Field, Reason: err.Error(), MalformedVar: part.fromVars}
	}
	return e.Fail(err.Error())
}

// Bool evaluates a [Condition].
func (e *Expression) Bool(call Call) (bool, error) {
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
		return false, e.Fail("the value is not a bool")
	}
	return bool(result), nil
}

// Units evaluates a cost or a count, which must not be negative. A value above
// the largest int64 gives that.
func (e *Expression) Units(call Call) (int64, error) {
	n, err := e.integer(call)
	if err != nil {
		return 0, e.wrap(err, 0)
	}
	if n < 0 {
		return 0, e.Fail("the value is negative")
	}
	return n, nil
}

// Int is Units for a value that may be negative.
func (e *Expression) Int(call Call) (int64, error) {
	n, err := e.integer(call)
	if err != nil {
		return 0, e.wrap(err, 0)
	}
	return n, nil
}

func (e *Expression) integer(call Call) (int64, error) {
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
			return int64(max(-MaxUnits, min(f, MaxUnits+1))), nil
		}
	}
	return 0, errors.New("the value is not an integer")
}

// Time evaluates the end of a period.
func (e *Expression) Time(call Call) (time.Time, error) {
	t, err := e.time(call)
	if err != nil {
		return time.Time{}, e.wrap(err, 0)
	}
	// An unset Timestamp reads as 1970, and Go's zero Time as the year 1.
	if t.Unix() <= 0 {
		return time.Time{}, e.Fail("the time is unset")
	}
	return t, nil
}

func (e *Expression) time(call Call) (time.Time, error) {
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

func (e *Expression) readVar(call Call, name string) (string, error) {
	value, err := call.Var(name)
	if err != nil {
		return "", &EvalError{Rule: e.source.Rule, Field: e.source.Field, Reason: "vars." + name + " could not be computed", Err: err}
	}
	return value, nil
}

// CheckTime returns what is wrong with a constant that has the role [Time], or nil.
func (e *Expression) CheckTime() error {
	if !e.IsConstant() {
		return nil
	}
	_, err := e.time(nil)
	return err
}
