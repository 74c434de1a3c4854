package budget

import (
	"cmp"
	"slices"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
)

// CEL walks maps in random order, so `request.labels.map(k, k)` would give one
// caller a new key on each call. Macros therefore get a map's keys sorted.

// sortedKeys is a function that no expression can spell.
const sortedKeys = "@sorted_keys"

// orderMaps rewrites each macro whose range may be a map.
func orderMaps(checked *ast.AST) {
	factory, id := ast.NewExprFactory(), ast.MaxID(checked)
	ast.PostOrderVisit(checked.Expr(), ast.NewExprVisitor(func(e ast.Expr) {
		if e.Kind() != ast.ComprehensionKind {
			return
		}
		loop := e.AsComprehension()
		if checked.GetType(loop.IterRange().ID()).Kind() == types.ListKind {
			return
		}
		id++
		checked.SetType(id, types.DynType)
		checked.SetReference(id, ast.NewFunctionReference(sortedKeys))
		e.SetKindCase(factory.NewComprehension(e.ID(), factory.NewCall(id, sortedKeys, loop.IterRange()),
			loop.IterVar(), loop.AccuVar(), loop.AccuInit(), loop.LoopCondition(), loop.LoopStep(), loop.Result()))
	}))
}

func runSortedKeys(ev *Evaluation, args []ref.Val) ref.Val {
	m, ok := args[0].(traits.Mapper)
	if !ok {
		return args[0]
	}
	ev.budget.spend(size(m), priceEntry)
	keys := make([]ref.Val, 0, size(m))
	for it := m.Iterator(); it.HasNext() == types.True; {
		keys = append(keys, it.Next())
	}
	chargeKeyBytes(&ev.budget, keys)
	slices.SortFunc(keys, func(a, b ref.Val) int {
		if comparer, ok := a.(traits.Comparer); ok && a.Type() == b.Type() {
			order, _ := comparer.Compare(b).(types.Int)
			return int(order)
		}
		return cmp.Compare(a.Type().TypeName(), b.Type().TypeName())
	})
	return newList(keys)
}
