package budget

import (
	"cel.dev/cel-go/interpreter"
)

// Prices, roughly in proportion to the time taken. The unit is one byte compared.
const (
	priceCompareByte = 1
	priceHashByte    = 2
	priceScanByte    = 16
	// priceConvertByte is for decoding text, or copying it.
	priceConvertByte = 48
	// priceBuildByte is for results that can be far larger than the arguments. It
	// keeps them to 16 MB.
	priceBuildByte = 128
	// priceValue is for a call, an element or a field.
	priceValue   = 512
	priceEntry   = 2048
	priceMessage = 2048

	// priceStep is what the documentation and the error call a step.
	priceStep = 2048
)

// budget is how much work the functions in one evaluation may still do. CEL's own limit cannot
// bound them: it charges a function only after it has returned, and charges a list by its length,
// however large the elements are.
type budget struct {
	left int64
	// function is the one that is running.
	function string
}

// spend ends the evaluation unless there is enough left for count things at
// that price. It panics, as CEL does at its own limit, since || and && can
// swallow an error.
func (b *budget) spend(count int, price int64) {
	if price > 0 && int64(count) > b.left/price {
		b.left = -1
		panic(interpreter.EvalCancelledError{Cause: interpreter.CostLimitExceeded, Message: ErrTooCostly.Error()})
	}
	b.left -= int64(count) * price
}

func (b *budget) exceeded() bool { return b.left < 0 }
