package budget

import (
	"strings"
	"unicode/utf8"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"

	"github.com/protoguard/protoguard/internal/ground/zone"
)

// An argument of the wrong type costs nothing here: CEL then refuses the call.

// priceTimeZone is for reading a zone's file, which CEL does on each call. A name
// that is not known has Go search every source of zones.
const priceTimeZone, priceUnknownZone = 32 * priceStep, 288 * priceStep

func textOf(v ref.Val) string {
	text, _ := v.(types.String)
	return string(text)
}

// byteLength is zero for all but strings and bytes.
func byteLength(v ref.Val) int {
	if data, ok := v.(types.Bytes); ok {
		return len(data)
	}
	return len(textOf(v))
}

func chargeSize(b *budget, args []ref.Val) { b.spend(len(textOf(args[0])), priceScanByte) }

func chargeShorter(b *budget, args []ref.Val) {
	b.spend(min(byteLength(args[0]), byteLength(args[1])), priceCompareByte)
}

func chargeConvert(b *budget, args []ref.Val) {
	for _, arg := range args {
		b.spend(byteLength(arg), priceConvertByte)
	}
}

func chargeTimeZone(b *budget, args []ref.Val) {
	chargeConvert(b, args)
	name := textOf(args[len(args)-1])
	if isOffset := strings.Contains(name, ":"); !isOffset && name != "" && name != "UTC" {
		b.spend(1, priceTimeZone)
		if !zone.Known(name) {
			b.spend(1, priceUnknownZone)
		}
	}
}

// chargeSearch is for package strings, which at worst compares all of the part
// at each position in the text, but many bytes at a time.
func chargeSearch(b *budget, args []ref.Val) {
	text, part := textOf(args[0]), textOf(args[1])
	if positions := len(text) - len(part) + 1; positions > 0 {
		b.spend(len(text), priceScanByte)
		b.spend(positions, int64(len(part)/4)*priceCompareByte)
	}
}

// chargeIndexOf is for CEL's own search, which compares one character at a time.
func chargeIndexOf(b *budget, args []ref.Val) {
	chargeConvert(b, args)
	text, part := utf8.RuneCountInString(textOf(args[0])), utf8.RuneCountInString(textOf(args[1]))
	b.spend(max(0, text-part+1), int64(part)*priceScanByte)
}

// occurrences counts args[1] in args[0], up to the limit in args[limitAt], if
// there is one.
func occurrences(b *budget, args []ref.Val, limitAt int) int {
	chargeSearch(b, args)
	count := strings.Count(textOf(args[0]), textOf(args[1]))
	if limitAt < len(args) {
		if limit, ok := args[limitAt].(types.Int); ok && limit >= 0 {
			return int(min(limit, types.Int(count)))
		}
	}
	return count
}

func chargeReplace(b *budget, args []ref.Val) {
	b.spend(occurrences(b, args, 3), int64(1+len(textOf(args[2])))*priceBuildByte)
}

func chargeSplit(b *budget, args []ref.Val) { b.spend(occurrences(b, args, 2), priceValue) }

func chargeJoin(b *budget, args []ref.Val) {
	if list, ok := args[0].(traits.Lister); ok && len(args) == 2 {
		b.spend(max(0, size(list)-1), int64(len(textOf(args[1])))*priceBuildByte)
	}
	chargePrinting(b, args[0], 0)
}

func chargeFormat(b *budget, args []ref.Val) {
	chargeConvert(b, args[:1])
	chargePrinting(b, args[1], 0)
}

// chargePrinting pays for v as text, which CEL copies again for each of the
// maps around it.
func chargePrinting(b *budget, v ref.Val, maps int64) {
	length := byteLength(v)
	switch v := v.(type) {
	case types.Double:
		length = 24
		if v > 1e20 || v < -1e20 || v != 0 && v > -1e-4 && v < 1e-4 {
			length = 330 // it is printed without an exponent
		}
	case traits.Lister:
		b.spend(size(v), priceValue+maps*priceScanByte)
		for i := range size(v) {
			chargePrinting(b, at(v, i), maps)
		}
	case traits.Mapper:
		b.spend(size(v), priceEntry+maps*priceScanByte)
		for keys := v.Iterator(); keys.HasNext() == types.True; {
			key := keys.Next()
			chargePrinting(b, key, maps+1)
			chargePrinting(b, v.Get(key), maps+1)
		}
	}
	b.spend(length, priceBuildByte+maps*priceScanByte)
}
