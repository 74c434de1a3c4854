package proctest

import (
	"context"
	"net"
	"os/exec"
	"sync"
	"testing"

	"github.com/protoguard/protoguard/internal/testing/expect"
)

func TestAReservedPortIsFreeWhileChildrenStart(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	var children sync.WaitGroup
	defer children.Wait()
	defer stop()
	for range 4 {
		children.Go(func() {
			for ctx.Err() == nil {
				_ = exec.CommandContext(ctx, "true").Run() // killed at the end
			}
		})
	}
	for range 500 {
		listener, err := net.Listen("tcp", Address(Port(t)))
		expect.NoError(t, err)
		expect.NoError(t, listener.Close())
	}
}
