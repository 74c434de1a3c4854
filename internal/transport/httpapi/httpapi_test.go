package httpapi

import (
	"math"
	"net/http"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestParseKey(t *testing.T) {
	for line, want := range map[string]string{
		`abc`: `abc`, ` "abc"` + "\t": `abc`, `a b\c`: `a b\c`, `"a, \"b\" \\"`: `a, "b" \`, `"abc";v=1`: `abc`, ``: ``, `""`: ``,
	} {
		got, err := ParseKey([]string{line})
		expect.NoError(t, err)
		expect.Equal(t, line, got, want)
	}
	for line, want := range map[string]error{
		`"`: errKeyQuotes, `"a\`: errKeyQuotes, `"a\"`: errKeyQuotes, `"a\n"`: errKeyQuotes, `a"`: errKeyQuotes, `"a"b`: errKeyQuotes,
		`"a", "b"`: errKeyRepeated, `a,b`: errKeyRepeated, "a\tb": errKeyNotASCII, `"é"`: errKeyNotASCII, "\xff": errKeyNotASCII,
	} {
		_, err := ParseKey([]string{line})
		expect.Equal(t, line, err, want)
	}
}

func TestAnyLimitIsAStructuredField(t *testing.T) {
	h := http.Header{}
	SetRateLimit(h, []Limit{
		{ID: "é\";q=9,\\\r\n%#", Quota: math.MaxInt64, Available: math.MaxInt64},
		{ID: "day", Quota: 1, Window: 2, Available: -1},
		{ID: "DAY", Quota: 3, Available: 1, EffectiveWindow: 4},
	})
	const id = `"%C3%A9%22;q=9,%5C%0D%0A%25%23"`
	expect.Equal(t, "the policies", h.Get("RateLimit-Policy"), id+`;q=999999999999999, "day";q=1;w=2, "DAY#2";q=3`)
	expect.Equal(t, "the states", h.Get("RateLimit"), id+`;a=999999999999999;w=0;r=999999999999999;t=0, "DAY#2";a=1;w=4;r=1;t=4`)
}

func TestCode(t *testing.T) {
	for status, want := range map[int]codes.Code{
		204: codes.OK, 303: codes.OK, 401: codes.Unauthenticated, 402: codes.FailedPrecondition, 502: codes.Unknown, 503: codes.Unavailable,
	} {
		expect.Equal(t, http.StatusText(status), Code(status), want)
	}
}

func TestAddMetadata(t *testing.T) {
	md := map[string][]string{}
	for name, value := range map[string]string{"A-Bin": "YQ==, Yg,!", "Note": "a\r\nb", "Grpc-Status": "0", "Connection": "close"} {
		AddMetadata(md, name, []string{value})
	}
	expect.Equal(t, "the metadata", md, map[string][]string{"a-bin": {"a", "b"}, "note": {"a  b"}})
}
