package budget

import (
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode/utf8"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
)

const (
	// priceMatch is for one character against one instruction of a pattern.
	priceMatch = 48
	// priceCompile is for a byte of a pattern, or an instruction made of it.
	priceCompile = 4 * priceStep
	// A class such as \pL is copied from a table of hundreds of ranges.
	priceUnicodeClass = 256 * priceStep
	// Under (?i), the parser visits each character of a range.
	priceFoldedRange = 16384 * priceStep
)

// pattern is a regular expression with its price. Each character of a text is charged for between
// least and most instructions, more as the text is longer.
type pattern struct {
	*regexp.Regexp
	least, most int
}

func (p *pattern) match(b *budget, v ref.Val) ref.Val {
	text, ok := v.(types.String)
	if !ok {
		return types.NoSuchOverloadErr()
	}
	n := utf8.RuneCountInString(string(text))
	b.spend(n, int64(max(1, p.least, min(p.most, n/2)))*priceMatch)
	return types.Bool(p.MatchString(string(text)))
}

// matchesConstant is for a pattern that the rule itself gives, and prices it by its length. A
// repetition such as x{1000} costs more only if it can begin anywhere in the text, since many
// attempts are then under way at once.
func matchesConstant(source string) (function, error) {
	tree, err := syntax.Parse(source, syntax.Perl)
	if err != nil {
		return function{}, err
	}
	p := &pattern{least: utf8.RuneCountInString(source)}
	if anchored := len(tree.Sub) > 0 && tree.Sub[0].Op == syntax.OpBeginText && tree.Op == syntax.OpConcat; !anchored || isUnbounded(tree) {
		p.most = instructions(tree) / 4
	}
	p.Regexp, err = regexp.Compile(source)
	return function{run: func(ev *Evaluation, args []ref.Val) ref.Val { return p.match(&ev.budget, args[0]) }}, err
}

func isUnbounded(tree *syntax.Regexp) bool {
	return tree.Op == syntax.OpStar || tree.Op == syntax.OpPlus || tree.Op == syntax.OpRepeat && tree.Max < 0 ||
		slices.ContainsFunc(tree.Sub, isUnbounded)
}

// runMatches is for a pattern that the caller may have chosen.
func runMatches(ev *Evaluation, args []ref.Val) ref.Val {
	source, ok := args[1].(types.String)
	if !ok {
		return types.NoSuchOverloadErr()
	}
	ev.budget.spend(len(source), priceHashByte)
	p := ev.patterns[string(source)]
	if p == nil {
		var err error
		if p, err = compilePattern(&ev.budget, string(source)); err != nil {
			return types.WrapErr(err)
		}
		if ev.patterns == nil {
			ev.patterns = map[string]*pattern{}
		}
		ev.patterns[string(source)] = p
	}
	return p.match(&ev.budget, args[0])
}

var (
	ignoresCase = regexp.MustCompile(`\(\?[msU]*i`)
	wideRange   = regexp.MustCompile(`-(\\x\{|[^[:ascii:]])`)
)

func compilePattern(b *budget, source string) (*pattern, error) {
	b.spend(len(source), priceCompile)
	b.spend(strings.Count(source, `\p`)+strings.Count(source, `\P`), priceUnicodeClass)
	if ignoresCase.MatchString(source) {
		b.spend(len(wideRange.FindAllStringIndex(source, -1)), priceFoldedRange)
	}
	tree, err := syntax.Parse(source, syntax.Perl)
	if err != nil {
		return nil, err
	}
	size := instructions(tree)
	b.spend(size, priceCompile)
	compiled, err := regexp.Compile(source)
	return &pattern{Regexp: compiled, least: size}, err
}

// instructions is about how many the tree compiles to. The parser has refused
// any tree for which that could overflow.
func instructions(tree *syntax.Regexp) int {
	n := 1
	if tree.Op == syntax.OpLiteral {
		n = len(tree.Rune)
	}
	for _, sub := range tree.Sub {
		n += instructions(sub)
	}
	if tree.Op == syntax.OpRepeat {
		n *= max(1, tree.Min, tree.Max)
	}
	return n
}
