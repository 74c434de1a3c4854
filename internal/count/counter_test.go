package count

import (
	"math/big"
	"math/rand/v2"
	"testing"
)

func TestMulDiv(t *testing.T) {
	// Beyond 2^53: remainders that add up to exactly the divisor, and quotients around the bound.
	cases := [][4]int64{
		{1e15 + 1, 1001, 1, 1002}, {1e15 + 1, 17, 1, 6}, {1<<50 + 1, 17, 1<<10 - 17, 1 << 10},
		{MaxUnits, 30, 0, 10}, {MaxUnits, 30, 10, 10}, {MaxUnits - 1, 30, 29, 10}, {MaxUnits, 41, 0, 10}, {MaxUnits, 4, 0, 1},
	}
	r := rand.New(rand.NewPCG(1, 5))
	for range 10_000 {
		cases = append(cases, [4]int64{r.Int64N(1 << r.IntN(52)), r.Int64N(1 << r.IntN(50)), r.Int64N(1 << 50), 1 + r.Int64N(1<<r.IntN(50))})
	}
	for _, numbers := range cases {
		a, b, add, c := numbers[0], numbers[1], numbers[2], numbers[3]
		n := new(big.Int).Mul(big.NewInt(a), big.NewInt(b))
		q, rem := n.DivMod(n.Add(n, big.NewInt(add)), big.NewInt(c), new(big.Int))
		gotQ, gotRem := mulDiv(a, b, add, c)
		if huge := q.Cmp(big.NewInt(MaxQuotient)) > 0; huge && gotQ != MaxQuotient || !huge && (gotQ != q.Int64() || gotRem != rem.Int64()) {
			t.Fatalf("mulDiv(%d, %d, %d, %d) = %d, %d; want %v, %v", a, b, add, c, gotQ, gotRem, q, rem)
		}
	}
}
