// Package budget bounds the time and memory that one CEL expression can take, whatever
// the caller sends. Every function whose work depends on its arguments pays for that work
// before or while it does it, and the evaluation ends when the budget is spent.
package budget

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common/functions"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/ext"
	"cel.dev/cel-go/interpreter"
)

// maxCost bounds one evaluation twice: in CEL's own units, of which an operation costs
// about one, and in the steps of the budget.
const maxCost = 1_000_000

// Variable is the name under which a program's activation must provide its [*Evaluation].
// No expression can spell it.
const Variable = "@evaluation"

// ErrTooCostly says that an evaluation was stopped.
var ErrTooCostly = fmt.Errorf("the expression takes more than %d steps", maxCost)

// An Evaluation is the state of one run of a program.
type Evaluation struct {
	budget budget
	// These keep what a macro would otherwise compile or copy on each turn.
	patterns map[string]*pattern
	fields   map[int64]ref.Val
}

// NewEvaluation returns one with its whole budget.
func NewEvaluation() Evaluation { return Evaluation{budget: budget{left: maxCost * priceStep}} }

func evaluationOf(frame *interpreter.ExecutionFrame) *Evaluation {
	found, _ := frame.ResolveName(Variable)
	return found.(*Evaluation)
}

// Err returns nil, or else [ErrTooCostly] with the function that overran the budget.
func (ev *Evaluation) Err() error {
	if !ev.budget.exceeded() {
		return nil
	}
	return fmt.Errorf("%w, in %s", ErrTooCostly, describeFunction(ev.budget.function))
}

// ChargeHeader pays for looking up a header whose name the caller may have chosen.
func (ev *Evaluation) ChargeHeader(name string) {
	ev.budget.function = hashedKey
	ev.budget.spend(len(name), priceConvertByte)
}

// library has CEL's standard functions and the extensions that expressions may use.
var library = sync.OnceValues(func() (*cel.Env, error) {
	return cel.NewEnv(ext.Strings(), ext.Lists(ext.ListsMaxRangeSize(maxRange)), ext.Sets())
})

// Library declares the functions and macros that this package can bound. It leaves out the
// extensions' own cost models, which CEL would rebuild for each method.
func Library() ([]cel.EnvOption, error) {
	env, err := library()
	if err != nil {
		return nil, err
	}
	return []cel.EnvOption{
		cel.FunctionDecls(slices.Collect(maps.Values(env.Functions()))...),
		cel.Macros(env.Macros()...),
		cel.ASTValidators(env.Validators()...),
	}, nil
}

// stockFunctions holds CEL's implementations, by overload and by name.
var stockFunctions = sync.OnceValues(func() (map[string]*functions.Overload, error) {
	env, err := library()
	if err != nil {
		return nil, err
	}
	stock := map[string]*functions.Overload{}
	for _, declared := range env.Functions() {
		bindings, err := declared.Bindings()
		if err != nil {
			return nil, err
		}
		for _, binding := range bindings {
			stock[binding.Operator] = binding
		}
	}
	return stock, nil
})

// Program returns a program that keeps to the budget, and whose macros visit a map's
// keys in order. It rewrites checked.
func Program(env *cel.Env, checked *cel.Ast) (cel.Program, error) {
	exposeHiddenWork(checked.NativeRep())
	orderMaps(checked.NativeRep())
	return env.Program(checked, cel.CostLimit(maxCost), cel.CustomDecoratorV2(meterCalls), cel.EvalOptions(cel.OptOptimize))
}
