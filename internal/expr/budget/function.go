package budget

import (
	"strings"

	"cel.dev/cel-go/common/functions"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/overloads"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/interpreter"
)

// function says how one of CEL's functions keeps to the budget. One field is set.
type function struct {
	// charge pays for the worst case, before CEL's implementation runs.
	charge func(b *budget, args []ref.Val)
	// run replaces that implementation, and pays as it goes.
	run func(ev *Evaluation, args []ref.Val) ref.Val
}

// meteredFunctions has every function whose time depends on its arguments.
var meteredFunctions = map[string]function{
	operators.Equals:        {run: runEquals},
	operators.NotEquals:     {run: runNotEquals},
	operators.In:            {run: runIn},
	operators.Less:          {charge: chargeShorter},
	operators.LessEquals:    {charge: chargeShorter},
	operators.Greater:       {charge: chargeShorter},
	operators.GreaterEquals: {charge: chargeShorter},
	operators.Add:           {charge: chargeConvert},

	"size":      {charge: chargeSize},
	"bool":      {charge: chargeConvert},
	"bytes":     {charge: chargeConvert},
	"double":    {charge: chargeConvert},
	"duration":  {charge: chargeConvert},
	"int":       {charge: chargeConvert},
	"string":    {charge: chargeConvert},
	"timestamp": {charge: chargeConvert},
	"uint":      {charge: chargeConvert},

	"getDate":         {charge: chargeTimeZone},
	"getDayOfMonth":   {charge: chargeTimeZone},
	"getDayOfWeek":    {charge: chargeTimeZone},
	"getDayOfYear":    {charge: chargeTimeZone},
	"getFullYear":     {charge: chargeTimeZone},
	"getHours":        {charge: chargeTimeZone},
	"getMilliseconds": {charge: chargeTimeZone},
	"getMinutes":      {charge: chargeTimeZone},
	"getMonth":        {charge: chargeTimeZone},
	"getSeconds":      {charge: chargeTimeZone},

	"startsWith":    {charge: chargeShorter},
	"endsWith":      {charge: chargeShorter},
	"charAt":        {charge: chargeConvert},
	"lowerAscii":    {charge: chargeConvert},
	"upperAscii":    {charge: chargeConvert},
	"substring":     {charge: chargeConvert},
	"trim":          {charge: chargeConvert},
	"strings.quote": {charge: chargeConvert},
	"contains":      {charge: chargeSearch},
	"indexOf":       {charge: chargeIndexOf},
	"lastIndexOf":   {charge: chargeIndexOf},
	"replace":       {charge: chargeReplace},
	"split":         {charge: chargeSplit},
	"join":          {charge: chargeJoin},
	"format":        {charge: chargeFormat},
	"matches":       {run: runMatches},

	"lists.range":           {charge: chargeRange},
	"slice":                 {charge: chargeSlice},
	"reverse":               {charge: chargeReverse},
	"flatten":               {charge: chargeFlatten},
	"sort":                  {charge: chargeSort},
	"@sortByAssociatedKeys": {charge: chargeSort},
	"distinct":              {run: runDistinct},
	"sets.contains":         onLists(containsAll),
	"sets.equivalent":       onLists(equivalent),
	"sets.intersects":       onLists(intersects),
	"hasAll":                onLists(containsAll),
	"hasOnly":               onLists(containsOnly),
	"hasExactly":            onLists(equivalent),
	"hasAny":                onLists(intersects),

	sortedKeys:  {run: runSortedKeys},
	hashedKey:   {run: runHashedKey},
	copied:      {run: runCopied},
	copiedField: {run: runCopiedField},
}

// describeFunction gives a function's name as an expression's author knows it.
func describeFunction(name string) string {
	switch name {
	case sortedKeys:
		return "sorting a map's keys"
	case hashedKey:
		return "looking up keys"
	case copied, copiedField:
		return "copying messages"
	case "@sortByAssociatedKeys":
		name = "sortBy"
	}
	return "`" + strings.Trim(name, "_@") + "`"
}

// meterCalls replaces the calls of meteredFunctions as CEL plans a program.
func meterCalls(node interpreter.InterpretableV2) (interpreter.InterpretableV2, error) {
	call, ok := node.(interpreter.InterpretableCall)
	if !ok {
		return node, nil
	}
	name, args := call.Function(), call.Args()
	if name == readOnce {
		return &cachedField{id: call.ID(), field: args[0]}, nil
	}
	f, ok := meteredFunctions[name]
	if !ok {
		return node, nil
	}
	if last, ok := args[len(args)-1].(interpreter.InterpretableConst); ok {
		if overloads.IsTypeConversionFunction(name) || call.OverloadID() == overloads.InList {
			return node, nil // CEL converts the constant now, or makes a set of it
		}
		if pattern, ok := last.Value().(types.String); ok && name == overloads.Matches {
			var err error
			if f, err = matchesConstant(string(pattern)); err != nil {
				return nil, err
			}
		}
	}
	stock, err := stockFunctions()
	if err != nil {
		return nil, err
	}
	metered := &meteredCall{function: f, id: call.ID(), name: name, args: args, stock: stock[call.OverloadID()]}
	if metered.stock == nil {
		metered.stock = stock[name]
	}
	return metered, nil
}

// meteredCall does not implement InterpretableCall, so that CEL's optimizer leaves it in place.
type meteredCall struct {
	function
	id    int64
	name  string
	args  []interpreter.InterpretableV2
	stock *functions.Overload
}

func (c *meteredCall) ID() int64 { return c.id }

func (c *meteredCall) Eval(vars interpreter.Activation) ref.Val {
	return interpreter.EvalActivation(vars, c.Exec)
}

func (c *meteredCall) Exec(frame *interpreter.ExecutionFrame) ref.Val {
	args := make([]ref.Val, len(c.args))
	for i, arg := range c.args {
		if args[i] = arg.Exec(frame); types.IsError(args[i]) {
			return args[i]
		}
	}
	result := c.apply(evaluationOf(frame), args)
	if err, failed := result.(*types.Err); failed { // with the node's ID, which tells whose value was at fault
		return types.NewErrWithNodeID(c.id, "%w", err.Unwrap())
	}
	return result
}

func (c *meteredCall) apply(ev *Evaluation, args []ref.Val) ref.Val {
	ev.budget.function = c.name
	ev.budget.spend(1, priceValue)
	if c.run != nil {
		return c.run(ev, args)
	}
	c.charge(&ev.budget, args)
	switch stock := c.stock; {
	case stock.OperandTrait != 0 && !args[0].Type().HasTrait(stock.OperandTrait):
		return types.NoSuchOverloadErr()
	case len(args) == 1 && stock.Unary != nil:
		return stock.Unary(args[0])
	case len(args) == 2 && stock.Binary != nil:
		return stock.Binary(args[0], args[1])
	default:
		return stock.Function(args...)
	}
}
