package answer_test

import (
	"testing"

	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestCredentials(t *testing.T) {
	a := answer.Answer{Response: &wrapperspb.StringValue{}}
	a.SetCredentials("digest")
	data, err := a.Encode()
	expect.NoError(t, err)
	expect.Equal(t, "the bytes", data, fixture(t, "credentials"))

	a, err = answer.Decode(data, &wrapperspb.StringValue{})
	expect.NoError(t, err)
	expect.Equal(t, "the digest", a.TakeCredentials(), "digest")
	expect.Equal(t, "headers left", len(a.Header), 0)
}

func TestDropCookies(t *testing.T) {
	a := answer.Answer{
		Header: map[string][]string{
			"set-cookie": {"a=1"}, "vary": {"set-cookie"}, answer.BodyKey: {"Set-Cookie: text"},
			":header": {"Set-Cookie: a=1", "Vary: Set-Cookie"}, ":opening": {"begin", "edit Set-Cookie: a=1"},
		},
		Trailer: map[string][]string{"set-cookie": {"a=1"}},
	}
	a.DropCookies()
	expect.Equal(t, "the header", a.Header, map[string][]string{
		"vary": {"set-cookie"}, answer.BodyKey: {"Set-Cookie: text"}, ":header": {"Vary: Set-Cookie"}, ":opening": {"begin"},
	})
	expect.Equal(t, "trailers left", len(a.Trailer), 0)
}
