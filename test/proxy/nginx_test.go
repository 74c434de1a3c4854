package proxy_test

import (
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

func TestBehindNginx(t *testing.T) {
	t.Parallel()
	const perAddress = `rate_limit: {name: "r" key: "client_ip" limit: {count: 1 per: "1h"}}`
	methods := rig.Methods{"Get": perAddress, "Pay": anonymous}
	f := start(t, methods, "--trusted-proxy", "127.0.0.1")
	c := rig.Dial(t, proxytest.Nginx(t, root, f.proxy.Addr))

	// The test itself is at a trusted address, so it stands for a load balancer in front of nginx.
	for _, caller := range []string{"192.0.2.1", "192.0.2.2"} {
		c.Call("Get", &request{}, "x-forwarded-for", caller, "protoguard-user", "forged").Is(rig.OK)
		expect.Equal(t, "the hops", f.header("x-forwarded-for"), caller+", 127.0.0.1, 127.0.0.1")
		expect.Equal(t, "the user", f.header("protoguard-user"), "")
		refused := c.Call("Get", &request{}, "x-forwarded-for", "198.51.100.7, "+caller).Is(rig.Limited).By("r")
		expect.Equal(t, "it says when to retry", refused.RetryAfter > 0, true)
	}

	first := c.Call("Pay", &request{}, key, "k").Is(rig.OK)
	c.Call("Pay", &request{}, key, "k").Is(rig.Replayed).Says(first.Text)

	large := &request{Id: strings.Repeat("x", 1<<20)}
	expect.Equal(t, "a long upload", finish(open(t, t.Context(), c.Conn, "/free.S/Chat"), large, large, large).Code(), codes.OK)

	// nginx must not hide a broken connection by sending the call again.
	runs := f.Runs()
	held := c.Go("Pay", &request{}, key, "cut", "hold", "1")
	f.AwaitRuns(t, runs+1)
	f.listener.Break()
	held().Is("Unavailable")
	c.Call("Pay", &request{}, key, "cut").Is(unknown)
	expect.Equal(t, "runs", f.Runs(), runs+1)
}
