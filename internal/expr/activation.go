package expr

import (
	"errors"
	"strings"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
	"cel.dev/cel-go/interpreter"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/expr/budget"
)

func (e *Expression) evalCEL(call Call) (ref.Val, error) {
	a := &activation{expression: e, call: call, evaluation: budget.NewEvaluation()}
	v, _, err := e.program.Eval(a)
	if err == nil {
		return v, nil
	}
	switch overrun := a.evaluation.Err(); {
	case overrun != nil:
		return nil, overrun
	case a.failure != nil:
		return nil, a.failure
	default:
		return nil, e.blame(err)
	}
}

// withoutValues replaces one of CEL's errors, which may quote a caller's values, with a fixed
// text.
func withoutValues(err error) error {
	if cancelled, ok := errors.AsType[interpreter.EvalCancelledError](err); ok && cancelled.Cause == interpreter.CostLimitExceeded {
		return budget.ErrTooCostly
	}
	if errors.Is(err, budget.ErrNestedAny) {
		return budget.ErrNestedAny
	}
	for _, known := range [][2]string{
		{"no such key", "a map lacks the key"},
		{"out of bounds", "an index is out of range"},
		{"out of range", "an index or a value is out of range"},
		{"by zero", "division by zero"},
		{"overflow", "a number overflows"},
		{"conversion", "a value cannot be converted"},
		{"no such overload", "a value has the wrong type"},
	} {
		if strings.Contains(err.Error(), known[0]) {
			return errors.New(known[1])
		}
	}
	return errors.New("the expression cannot be evaluated for this call")
}

// activation hands a call's variables to CEL as it asks for them.
type activation struct {
	expression *Expression
	call       Call
	// failure is the first error from reading a variable.
	failure    error
	evaluation budget.Evaluation
}

func (*activation) Parent() cel.Activation { return nil }

func (a *activation) ResolveName(name string) (any, bool) {
	switch name {
	case budget.Variable:
		return &a.evaluation, true
	case "request":
		return a.message(a.expression.readRequest(a.call)), true
	case "response":
		return a.message(a.expression.readResponse(a.call)), true
	case "client_ip":
		var buffer [64]byte
		return types.String(a.expression.appendIP(buffer[:0], a.call.ClientIP())), true
	case "user":
		return types.String(a.call.User()), true
	case "metadata":
		return lazyMap{emptyMap, a.header}, true
	case "vars":
		return lazyMap{emptyMap, a.variable}, true
	case "status.code":
		status, _ := a.call.Status()
		return types.Int(status), true
	case "status.message":
		_, message := a.call.Status()
		return types.String(message), true
	}
	return nil, false
}

func (a *activation) fail(err error) ref.Val {
	if a.failure == nil {
		a.failure = err
	}
	return types.WrapErr(err)
}

func (a *activation) message(m protoreflect.Message, err error) any {
	if err != nil {
		return a.fail(err)
	}
	return m.Interface()
}

func (a *activation) header(name string) ref.Val {
	a.evaluation.ChargeHeader(name)
	return types.String(a.call.Header(strings.ToLower(name)))
}

func (a *activation) variable(name string) ref.Val {
	value, err := a.expression.readVar(a.call, name)
	if err != nil {
		return a.fail(err)
	}
	return types.String(value)
}

var emptyMap = types.NewStringStringMap(types.DefaultTypeAdapter, nil)

// lazyMap is metadata or vars. It has a value for every name and cannot be
// listed; the compiler lets expressions do nothing but look names up.
type lazyMap struct {
	traits.Mapper
	read func(name string) ref.Val
}

func (m lazyMap) Get(key ref.Val) ref.Val {
	name, ok := key.(types.String)
	if !ok {
		return types.MaybeNoSuchOverloadErr(key)
	}
	return m.read(string(name))
}

func (m lazyMap) Find(key ref.Val) (ref.Val, bool) { return m.Get(key), true }

func (m lazyMap) Contains(key ref.Val) ref.Val {
	value := m.Get(key)
	if text, ok := value.(types.String); ok {
		return types.Bool(text != "")
	}
	return value
}
