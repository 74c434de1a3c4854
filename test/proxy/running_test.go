package proxy_test

import (
	"context"
	"net"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/testing/expect"
	"github.com/protoguard/protoguard/internal/testing/proctest"
	"github.com/protoguard/protoguard/internal/testing/prototest"
	"github.com/protoguard/protoguard/internal/testing/proxytest"
	"github.com/protoguard/protoguard/internal/testing/redistest"
	"github.com/protoguard/protoguard/internal/testing/rig"
)

// refusal runs a proxy that must not start, and returns what it says.
func refusal(t *testing.T, flags ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), expect.Timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, binary, append([]string{"serve", "--listen", proctest.Address(0)}, flags...)...)
	output, _ := cmd.CombinedOutput()
	expect.Equal(t, "the exit code", cmd.ProcessState.ExitCode(), 2)
	return string(output)
}

func TestAMistakeStopsTheStart(t *testing.T) {
	t.Parallel()
	keyed := func(key string) string {
		return `rate_limit: {name: "r" key: "` + key + `" limit: {count: 1 per: "1h"}}`
	}
	addr := proctest.Address(proctest.Port(t))
	_, port, _ := net.SplitHostPort(addr)
	locked := redistest.Start(t, redistest.WithPassword("right")).Addr
	for _, c := range []struct{ rule, flags, advice string }{
		{keyed("user"), "", "add --identify or --user-header"},
		{"idempotency: {}", "", "add --identify or --user-header"},
		{keyed("vars.plan"), "--user-header x-user --trusted-proxy ::1", `no var "plan" can be had without --identify`},
		{keyed("client_ip"), "", "add --trusted-proxy with your proxies' networks, or with 'none'"},
		{keyed("user"), "--user-header x-user", "--trusted-proxy"},
		{keyed("user"), "--user-header x-user --trusted-proxy none", "--trusted-proxy"},
		{`rate_limit: {name: "r" metered: true limit: {count: 1 per: "1h"}}`, "", "add spend"},
		{`lock: {name: "l" on_reject: "cached"}`, "", `no handler "cached"`},
		{`idempotency: {scope: "''" store: "sql"}`, "", "a --policy-file can replace the rule"},
		{plenty, "--threshold-webhook billing/hook", "begins with http://"},
		{plenty, "--postgres postgres://127.0.0.1/billing", "a ledger's flag is --ledger"},
		{plenty, "--ca-cert ca.pem", "--upstream-ca"},
		{plenty, "--cert a.pem --cert-key a.key", "--tls-cert"},
		{plenty, "--listen " + port, "would call itself"},
		{plenty, "--listen :" + port, "would call itself"},
		{plenty, "--listen " + addr + " --upstream localhost:" + port, "would call itself"},
		{plenty, "--listen " + addr + " --upstream 0.0.0.0:" + port, "would call itself"},
		{plenty, "--listen unix:socket --identify unix:./socket", "--identify and --listen"},
		{plenty, "--timeout 1m --redis redis://:wrong@" + locked, "WRONGPASS"},
		{plenty, "--timeout 1m --redis redis://" + locked, "NOAUTH"},
		{plenty, "--timeout 1m --redis redis://:right@" + locked + "/99", "DB index"},
		{plenty, "--max-message-size 0", "above zero"},
		{plenty, "--max-message-size 4GiB", "below 2GiB"},
		{plenty, "--max-message-size large", "such as 16MiB"},
		{plenty, "--ledger mysql://billing", "--ledger takes postgres://"},
		{"", "", "no method has a rule"},
		{plenty, "--trusted-proxy nginx", "no address or network"},
		{plenty, "--max-streams 0", "above zero"},
		{plenty, "--client-ca ca.pem", "needs --tls-cert"},
		{plenty, "--upstream http://localhost", "not HOST:PORT"},
		{plenty, "--upstream server.invalid:1", "add --upstream-tls, or --plaintext"},
	} {
		said := refusal(t, append([]string{"--image", image(t, rig.Methods{"Get": c.rule}), "--upstream", addr}, strings.Fields(c.flags)...)...)
		contains(t, said, c.advice)
		expect.Equal(t, "the advice is for Go", strings.Contains(said, "interceptor."), false)
	}
}

type listedService struct{}

func (listedService) GetServiceInfo() map[string]grpc.ServiceInfo {
	return map[string]grpc.ServiceInfo{"test.v1.S": {}}
}

func TestRulesFromReflection(t *testing.T) {
	t.Parallel()
	files := prototest.File(t, `message M {} service S { rpc Get(M) returns (M) { option (protoguard.v1.method) = {`+oneAnHour+`}; } }`)
	u := newUpstream(t)
	reflectionpb.RegisterServerReflectionServer(u.server, reflection.NewServerV1(reflection.ServerOptions{Services: listedService{}, DescriptorResolver: files}))
	healthpb.RegisterHealthServer(u.server, health.NewServer())

	// The upstream's first two connections fail, as if it were still starting.
	listener := proxytest.Listen(t)
	go func() {
		for range 2 {
			_, _ = listener.Accept()
			listener.Break()
		}
		_ = u.server.Serve(listener)
	}()
	c := rig.Dial(t, proxytest.Start(t, binary, "--upstream", listener.Addr().String(), "--timeout", "1m").Addr)
	c.Call("Get", &request{}).Is(rig.OK)
	c.Call("Get", &request{}).Is(rig.Limited)

	checked, err := healthpb.NewHealthClient(c.Conn).Check(t.Context(), &healthpb.HealthCheckRequest{})
	expect.NoError(t, err)
	expect.Equal(t, "health", checked.GetStatus(), healthpb.HealthCheckResponse_SERVING)
	s, err := reflectionpb.NewServerReflectionClient(c.Conn).ServerReflectionInfo(t.Context())
	expect.NoError(t, err)
	expect.NoError(t, s.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}))
	listed, err := s.Recv()
	expect.NoError(t, err)
	contains(t, listed.String(), "test.v1.S")
}

// Servers print that address, so people copy it.
func TestEveryInterfaceIsThisHost(t *testing.T) {
	t.Parallel()
	_, port, _ := net.SplitHostPort(newUpstream(t).serve(proxytest.Listen(t)))
	p := proxytest.Start(t, binary, "--image", image(t, rig.Methods{"Get": plenty}), "--upstream", "0.0.0.0:"+port)
	rig.Dial(t, p.Addr).Call("Get", &request{}).Is(rig.OK)
}

func TestUnixSockets(t *testing.T) {
	t.Parallel()
	dir := proctest.TempDir(t)
	front, back := filepath.Join(dir, "front"), filepath.Join(dir, "back")
	listener, err := net.Listen("unix", back)
	expect.NoError(t, err)
	u := newUpstream(t)
	u.serve(listener)
	flags := []string{"--image", image(t, rig.Methods{"Get": oneAnHour}), "--listen", "unix:" + front, "--upstream", "unix://" + back}
	for range 2 { // the second finds the socket of the first, which was killed
		p := proxytest.Start(t, binary, flags...)
		contains(t, refusal(t, flags...), "--listen")
		c := rig.Dial(t, "unix:"+front)
		c.Call("Get", &request{}).Is(rig.OK)
		c.Call("Get", &request{}).Is(rig.Limited)
		p.Stop()
	}
}

func TestBounds(t *testing.T) {
	t.Parallel()
	f := start(t, rig.Methods{"Get": plenty}, "--max-streams", "2", "--max-message-size", "1 KiB")
	for _, compression := range []string{"", gzip.Name} {
		err := f.Conn.Invoke(t.Context(), rig.FullMethod("Get"), &request{Id: strings.Repeat("x", 2000)}, new(response), grpc.UseCompressor(compression))
		expect.Equal(t, "a large request", status.Code(err), codes.ResourceExhausted)
	}
	idle := func() bool { return f.proxy.Metric("protoguard_proxy_open_calls") == 0 }
	expect.Eventually(t, idle)
	held := []func() rig.Result{f.Go("Get", &request{}, "hold", "1"), f.Go("Free", &request{}, "hold", "1")}
	f.AwaitRuns(t, 2)
	f.Call("Get", &request{}).Is("Unavailable")
	expect.Equal(t, "refusals", f.proxy.Metric(`protoguard_proxy_refusals_total{reason="too_many_streams"}`), 1)
	f.Release(t)
	f.Release(t)
	for _, result := range held {
		result().Is(rig.OK)
	}
	expect.Eventually(t, idle)
	f.Call("Get", &request{}).Is(rig.OK)
}

func TestAStopLetsCallsFinish(t *testing.T) {
	t.Parallel()
	methods, flags := rig.Methods{"Pay": anonymous}, onRedis(t, redistest.Namespace(t))
	f := start(t, methods, append(flags, "--stop-timeout", "1m")...)
	running := f.Go("Pay", &request{}, key, "k", "hold", "1")
	f.AwaitRuns(t, 1)
	expect.NoError(t, f.proxy.Signal(syscall.SIGTERM))
	expect.Await(t, "new calls to fail", func() bool { return f.Call("Free", &request{}).Code == codes.Unavailable })
	_, err := f.proxy.Get("/readyz")
	contains(t, err.Error(), "stopping")
	f.Release(t)
	running().Is(rig.OK)
	awaitExit(t, f.proxy)
	start(t, methods, flags...).Call("Pay", &request{}, key, "k").Is(rig.Replayed).Says("run 1")
}

func TestAStopCutsOffWhatOutlastsIt(t *testing.T) {
	t.Parallel()
	methods := rig.Methods{"Pay": anonymous + `lock: {name: "l" wait: "0s" lease: "1h"}`}
	flags := onRedis(t, redistest.Namespace(t))
	f := start(t, methods, append(flags, "--stop-timeout", "100ms")...)
	running := f.Go("Pay", &request{}, key, "k", "hold", "1")
	f.AwaitRuns(t, 1)
	expect.NoError(t, f.proxy.Signal(syscall.SIGTERM))
	running().Is("Unavailable")
	awaitExit(t, f.proxy)
	next := start(t, methods, flags...)
	next.Call("Pay", &request{}, key, "k").Is(unknown)
	next.Call("Pay", &request{}).Is(rig.Busy) // the upstream may still be at work
}

func awaitExit(t *testing.T, p *proxytest.Proxy) {
	t.Helper()
	expect.Await(t, "the exit", p.Exited)
	expect.Equal(t, "it has reported an error", strings.Contains(p.Log(), "protoguard: "), false)
}

// The upstream allows a connection as few streams as some servers do.
func TestMemoryIsFlatOverManyOpenStreams(t *testing.T) {
	t.Setenv("GOGC", "100") // so that the proxy has no ballast
	streams := expect.Rounds(2000, 10000)
	u := newUpstream(t, grpc.MaxConcurrentStreams(100))
	policy := proxytest.File(t, "policy.txtpb", []byte(`entry { selector: "*" policy { rate_limit { name: "r" each_message: true limit { count: 1000000 per: "1h" } } } }`))
	p := proxytest.Start(t, binary, "--image", chatImage(t), "--policy-file", policy, "--upstream", u.serve(proxytest.Listen(t)))
	c := rig.Dial(t, p.Addr)
	idle := p.Metric("go_goroutines")
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	all := make([]grpc.ClientStream, streams)
	for i := range all {
		all[i] = open(t, ctx, c.Conn, rig.FullMethod("Chat"))
	}
	talk := func(rounds int) (live float64) {
		req := &request{Id: strings.Repeat("x", 8<<10)}
		for range rounds {
			for batch := range slices.Chunk(all, 200) {
				for _, s := range batch {
					expect.NoError(t, s.SendMsg(req))
				}
				for _, s := range batch {
					expect.NoError(t, s.RecvMsg(new(response)))
				}
			}
		}
		// The collector aims at twice what it last found alive.
		return (p.Metric("go_memstats_next_gc_bytes")/(1+p.Metric("go_gc_gogc_percent")/100) + p.Metric("go_memstats_stack_inuse_bytes")) / float64(streams)
	}
	early, late := talk(2), talk(4)
	t.Logf("%d streams: %.0f bytes each, and later %.0f", streams, early, late)
	if late > early+16<<10 || late > 100<<10 { // what a stream has carried meanwhile is 32 KiB
		t.Error("the streams' memory is not flat")
	}
	leave()
	expect.Await(t, "the streams to end", func() bool {
		return p.Metric("protoguard_proxy_open_calls") == 0 && p.Metric("go_goroutines") < idle+float64(streams)/10
	})
}

func chatImage(t *testing.T) string {
	set, err := proto.Marshal(prototest.DescriptorSet(t, map[string]string{
		"test.proto": prototest.Header + `message M {} service S { rpc Chat(stream M) returns (stream M); }`,
	}))
	expect.NoError(t, err)
	return proxytest.File(t, "chat.binpb", set)
}
