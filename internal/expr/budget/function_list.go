package budget

import (
	"math/bits"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
)

// maxRange is the longest list that lists.range makes.
const maxRange = 1_000_000

func chargeRange(b *budget, args []ref.Val) {
	if n, ok := args[0].(types.Int); ok && n >= 0 && n <= maxRange {
		b.spend(int(n), priceValue)
	}
}

func chargeSlice(b *budget, args []ref.Val) {
	list, ok := args[0].(traits.Lister)
	start, _ := args[1].(types.Int)
	end, _ := args[2].(types.Int)
	if ok && 0 <= start && start <= end && end <= types.Int(size(list)) {
		b.spend(int(end-start), priceValue)
	}
}

func chargeReverse(b *budget, args []ref.Val) {
	if list, ok := args[0].(traits.Lister); ok {
		b.spend(size(list), priceValue)
	}
	chargeConvert(b, args)
}

func chargeFlatten(b *budget, args []ref.Val) {
	depth := types.Int(1)
	if len(args) == 2 {
		depth, _ = args[1].(types.Int)
	}
	chargeElements(b, args[0], depth)
}

// chargeElements pays for a list's elements, and theirs down to depth.
func chargeElements(b *budget, v ref.Val, depth types.Int) {
	list, ok := v.(traits.Lister)
	if !ok {
		return
	}
	n := size(list)
	b.spend(n, priceValue)
	for i := 0; i < n && depth > 0; i++ {
		chargeElements(b, at(list, i), depth-1)
	}
}

// chargeSort also converts the keys, which CEL would do for each comparison.
func chargeSort(b *budget, args []ref.Val) {
	list, ok := args[len(args)-1].(traits.Lister)
	if !ok {
		return
	}
	b.spend(size(list), rounds(size(list))*priceValue)
	keys := elements(list)
	chargeKeyBytes(b, keys)
	args[len(args)-1] = newList(keys)
}

// chargeKeyBytes pays for what long keys add to a sort.
func chargeKeyBytes(b *budget, keys []ref.Val) {
	for _, key := range keys {
		b.spend(byteLength(key), rounds(len(keys))*priceCompareByte)
	}
}

// rounds is about how often a sort of n elements compares each.
func rounds(n int) int64 { return int64(bits.Len(uint(n))) }

func elements(list traits.Lister) []ref.Val {
	values := make([]ref.Val, size(list))
	for i := range values {
		values[i] = at(list, i)
	}
	return values
}

func newList(values []ref.Val) traits.Lister {
	return types.NewRefValList(types.DefaultTypeAdapter, values)
}

func size(v traits.Sizer) int {
	n, _ := v.Size().(types.Int)
	return int(n)
}

func at(list traits.Lister, i int) ref.Val { return list.Get(types.Int(i)) }
