package guardtest_test

import (
	"context"
	"testing"

	"google.golang.org/grpc"

	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	pb "github.com/protoguard/protoguard/internal/testing/testservice"
)

func TestOverload(t *testing.T) {
	files := prototest.File(t, `message R {} service S { rpc M(R) returns (R) { option (protoguard.v1.method).shed = {name: "gpu" wait: "1m"}; } }`)
	guard := guardtest.New(t, interceptor.WithFiles(files))
	release, ended := make(chan struct{}), make(chan error, 2)
	call := func() {
		_, err := guard.UnaryServerInterceptor()(t.Context(), &pb.Request{}, &grpc.UnaryServerInfo{FullMethod: "/test.v1.S/M"},
			func(context.Context, any) (any, error) { <-release; return &pb.Response{}, nil })
		ended <- err
	}
	end := guard.Overload("gpu", 0)
	call()
	expect.Equal(t, "the reason", guardtest.RefusalOf(<-ended).Reason, interceptor.ReasonServerOverloaded)
	end()

	end = guard.Overload("gpu", 1)
	go call()
	go call()
	expect.Eventually(t, func() bool { return guard.Queued("gpu") == 1 })
	end()
	expect.Equal(t, "queued after the overload", guard.Queued("gpu"), 0)
	close(release)
	expect.NoError(t, <-ended)
	expect.NoError(t, <-ended)
}
