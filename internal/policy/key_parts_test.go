package policy_test

import (
	"fmt"
	"testing"

	"github.com/protoguard/protoguard/internal/policy"
	"github.com/protoguard/protoguard/internal/policy/describe"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func TestKeyPartsDifferOnlyInMoreThanSpelling(t *testing.T) {
	// The expressions in one row are the same part, and no two rows are.
	rows := [][]string{
		{`request.from`, " request\n\t. from ", `(request.from) // the payer`},
		{`request.to`},
		{`request.from + "a b"`, `request.from+'a b'`, `request.from + r"""a b"""`, `request.from + "a\x20b"`},
		{`request.from + "ab"`},
		{`request.from + "A b"`},
		{`metadata["x-key"]`, `metadata['X-Key']`},
		{`vars.plan + user`, `vars["plan"] + user`},
		{`request.labels["a"]`},
		{`request.labels["A"]`},
		{`request.ids.map(x, x + "!")`, `request.ids.map( x,x+'!' )`},
		{`request.ids.map(x, x + "?")`},
		{`(request.i32 + 1) * 16`, `((request.i32+1))*0x10`},
		{`request.i32 + 1 * 16`},
	}
	var policies []string
	var rowOf []int
	for row, spellings := range rows {
		for _, text := range spellings {
			policies, rowOf = append(policies, keyed(text)), append(rowOf, row)
		}
	}
	f := compile(t, policies...)
	for i := range policies {
		for j := range policies {
			a, b := f.limit(i).KeyParts()[0], f.limit(j).KeyParts()[0]
			expect.Equal(t, a.Expression+" and "+b.Expression, a.Equal(b), rowOf[i] == rowOf[j])
		}
	}

	retyped := f.limit(0).KeyParts()[0]
	retyped.Type = "number"
	expect.Equal(t, "a field that was a number", retyped.Equal(f.limit(0).KeyParts()[0]), false)
}

func TestKeyVersion(t *testing.T) {
	wantOne(t, "without a period", mistakes(prototest.File(t, service(limit("key_version: 1"))), policy.Config{}), "key_version: has no effect")

	f := compile(t, limit(`key_version: 2 limit: {count: 1, calendar: CALENDAR_DAY}`)+` idempotency: {key_version: 3}`)
	versions := map[string]string{}
	for _, r := range describe.Plan(f.plans[0], func(code string) string { return code }) {
		versions[r.Name] = r.Facts[len(r.Facts)-1]
	}
	expect.Equal(t, "explained", fmt.Sprint(versions), "map[idempotency:Key version: 3 r:Key version: 2]")
}
