package budget

import (
	"slices"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"
)

// CEL's functions on sets compare every element with every other. These compare
// only those with the same hash, and leave it to CEL's equality to decide.

type element struct {
	value ref.Val
	hash  uint64
}

// hashElements returns the lists' elements in one slice, with hashes that can be
// compared among them all.
func hashElements(b *budget, lists ...traits.Lister) []element {
	var all []element
	for _, list := range lists {
		b.spend(size(list), priceValue)
		all = slices.Grow(all, size(list))
		for i := range size(list) {
			all = append(all, element{value: at(list, i)})
		}
	}
	h := hasher{budget: b, bytePrice: priceHashByte}
	for h.precision != noHashes {
		for i := range all {
			all[i].hash = h.value(all[i].value)
		}
		if h.needs <= h.precision {
			return all
		}
		h.precision = h.needs
	}
	for i := range all {
		all[i].hash = 0
	}
	return all
}

// valueSet holds values by their hash.
type valueSet map[uint64][]ref.Val

// newValueSet keeps duplicates, since CEL's equality is not transitive among large numbers. That
// costs little, since a search ends at the first match.
func newValueSet(elements []element) valueSet {
	set := make(valueSet, len(elements))
	for _, e := range elements {
		set.add(e)
	}
	return set
}

func (s valueSet) add(e element) { s[e.hash] = append(s[e.hash], e.value) }

func (s valueSet) has(b *budget, e element) bool {
	return slices.ContainsFunc(s[e.hash], func(other ref.Val) bool {
		b.spend(1, priceValue)
		return equal(b, e.value, other) == types.True
	})
}

// listArgument checks the type as CEL does, which is by the first element.
func listArgument(v ref.Val) (traits.Lister, bool) {
	list, ok := v.(traits.Lister)
	return list, ok && (size(list) == 0 || !types.IsError(at(list, 0)))
}

func runDistinct(ev *Evaluation, args []ref.Val) ref.Val {
	list, ok := listArgument(args[0])
	if !ok {
		return types.NoSuchOverloadErr()
	}
	var distinct []ref.Val
	seen := valueSet{}
	for _, e := range hashElements(&ev.budget, list) {
		if !seen.has(&ev.budget, e) {
			seen.add(e)
			distinct = append(distinct, e.value)
		}
	}
	return newList(distinct)
}

// onLists makes a function of a relation between two sets.
func onLists(holds func(b *budget, x, y []element) bool) function {
	return function{run: func(ev *Evaluation, args []ref.Val) ref.Val {
		x, xOK := listArgument(args[0])
		y, yOK := listArgument(args[1])
		if !xOK || !yOK {
			return types.NoSuchOverloadErr()
		}
		all := hashElements(&ev.budget, x, y)
		return types.Bool(holds(&ev.budget, all[:size(x)], all[size(x):]))
	}}
}

func containsAll(b *budget, x, y []element) bool {
	set := newValueSet(x)
	return !slices.ContainsFunc(y, func(e element) bool { return !set.has(b, e) })
}

func containsOnly(b *budget, x, y []element) bool { return containsAll(b, y, x) }

func equivalent(b *budget, x, y []element) bool { return containsAll(b, x, y) && containsAll(b, y, x) }

func intersects(b *budget, x, y []element) bool {
	set := newValueSet(y)
	return slices.ContainsFunc(x, func(e element) bool { return set.has(b, e) })
}
