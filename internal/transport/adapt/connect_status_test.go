package adapt_test

import (
	"errors"
	"fmt"
	"testing"

	connectv1 "connectrpc.com/connect"
	connectv2 "connectrpc.com/connect/v2"
	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/transport/adapt"
)

func describe(err error) string {
	st := adapt.ConnectStatus(err)
	if st == nil {
		return "none"
	}
	return fmt.Sprint(code.Code(st.GetCode()), " ", st.GetMessage())
}

// This test links neither adapter.
func TestEveryConnectCodeIsRead(t *testing.T) {
	for n := code.Code_CANCELLED; n <= code.Code_UNAUTHENTICATED; n++ {
		for _, message := range []string{"", "not_found: a back end's text"} {
			want := fmt.Sprint(n, " ", message)
			expect.Equal(t, "version 1", describe(fmt.Errorf("aborted: %w", connectv1.NewError(connectv1.Code(n), errors.New(message)))), want)
			expect.Equal(t, "version 2", describe(fmt.Errorf("aborted: %w", connectv2.NewError(connectv2.Code(n), message))), want)
		}
	}
}

// A lookalikeError has some of the methods, and the text, of a Connect error.
type lookalikeError struct{ cause error }

func (lookalikeError) Error() string   { return "not_found: x" }
func (lookalikeError) Message() string { return "x" }
func (e lookalikeError) Unwrap() error { return e.cause }

func TestWhichErrorIsConnects(t *testing.T) {
	inner := connectv1.NewError(connectv1.CodeAborted, errors.New("inner"))
	for name, tc := range map[string]struct {
		err  error
		want string
	}{
		"nil":                {nil, "none"},
		"plain":              {errors.New("not_found: x"), "none"},
		"a lookalike":        {lookalikeError{}, "none"},
		"inside a lookalike": {lookalikeError{inner}, "ABORTED inner"},
		"the outermost":      {connectv2.NewError(connectv2.CodeNotFound, "outer").WithCause(inner), "NOT_FOUND outer"},
		"a back end's":       {connectv2.NewError(connectv2.CodeUnauthenticated, "secret").WithRemote(), "INTERNAL "},
		"code zero":          {connectv1.NewError(0, errors.New("x")), "UNKNOWN x"},
	} {
		expect.Equal(t, name, describe(tc.err), tc.want)
	}
}
