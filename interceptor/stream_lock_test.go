package interceptor_test

import (
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/lock"
)

func TestAStreamThatLostItsLockGetsNoMessage(t *testing.T) {
	r := rig{
		service: rpc(bidiStream, `lock: {name: "l" lease: "600ms" store: "own"}`),
		opts:    []interceptor.Option{interceptor.WithLockStore("own", forgetfulLocks{lock.NewMemoryStore(lock.MemoryOptions{})})},
		stream: func(s grpc.ServerStream) error {
			<-s.Context().Done()
			req := &request{}
			err := s.RecvMsg(req)
			expect.Equal(t, "the message", req.GetId(), "")
			return err
		},
	}.start(t)
	r.converse(&request{Id: "withdraw"}).fails(codes.Aborted)
}
