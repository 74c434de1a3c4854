package client_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	"github.com/protoguard/protoguard/client"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
)

func TestShedCallsMakeNoRetryStorm(t *testing.T) {
	files := bank(t, "", "", "")
	req, shed := prototest.Message(t, files, "test.v1.Request", ""), refusal(pay, "SERVER_OVERLOADED", time.Second, pushback, "1000")
	synctest.Test(t, func(t *testing.T) {
		intercept := client.UnaryClientInterceptor(client.WithFiles(files))
		attempts := func(calls int, a answer) (n int) {
			for range calls {
				_ = intercept(t.Context(), pay, req, nil, nil, func(_ context.Context, _ string, _, _ any, _ *grpc.ClientConn, opts ...grpc.CallOption) error {
					n++
					*opts[0].(grpc.TrailerCallOption).TrailerAddr = a.trailer
					return a.err
				})
			}
			return n
		}
		expect.Equal(t, "attempts of the first call", attempts(1, shed), 3)
		expect.Equal(t, "attempts of the next 1,000", attempts(1000, shed), 1008)
		expect.Equal(t, "attempts after another refusal", attempts(1, limited(time.Second)), 5)
		attempts(30, answer{})
		expect.Equal(t, "attempts after 30 successes", attempts(10, shed), 13)
		attempts(1000, answer{})
		expect.Equal(t, "attempts after a long calm", attempts(100, shed), 110)
	})
}
