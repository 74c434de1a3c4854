package interceptor_test

import (
	"context"
	"net"
	"net/netip"
	"testing"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

func onUnixSocket(t *testing.T) (net.Listener, func(context.Context, string) (net.Conn, error)) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	listener, err := net.Listen("unix", "s")
	expect.NoError(t, err)
	return listener, func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", "s")
	}
}

func TestALocalPeerIsTrustedWhereLoopbackIs(t *testing.T) {
	for name, listen := range map[string]func(*testing.T) (net.Listener, func(context.Context, string) (net.Conn, error)){
		"Unix socket": onUnixSocket, "in process": inProcess,
	} {
		for trusted, want := range map[string][]bool{
			"127.0.0.1/32": {true, true, false, true, false},
			"::1/128":      {true, true, false, true, false},
			"10.0.0.0/8":   {true, false, false, false, false},
		} {
			listener, dial := listen(t)
			// The peer has no address, so the allowlist is not for it.
			guard := guardHealth(t, "Check", limit("ip", `key: "client_ip" allow: {values: ["127.0.0.1", "::1"]}`+onceAMinute),
				interceptor.WithTrustedProxies(netip.MustParsePrefix(trusted)))
			client := serveHealth(t, listener, dial, both(guard))
			var passed []bool
			for _, addr := range []string{"192.0.2.1", "192.0.2.2", "192.0.2.1", "", ""} {
				_, err := client.Check(metadata.AppendToOutgoingContext(t.Context(), xff, addr), &healthpb.HealthCheckRequest{})
				passed = append(passed, err == nil)
			}
			expect.Equal(t, name+", trusting "+trusted, passed, want)
		}
	}
}

func TestTheNamedHeaderNeedsATrustedPeer(t *testing.T) {
	r := start(t, perIP, interceptor.WithClientIPHeader("X-Real-IP"), interceptor.WithTrustedProxies(netip.MustParsePrefix("192.0.2.0/24")))
	r.call(&request{}, "x-real-ip", "198.51.100.1").ok()
	r.call(&request{}, "x-real-ip", "198.51.100.2").limited("ip")
}

func TestMistakesInWithClientIPHeader(t *testing.T) {
	header, proxies := interceptor.WithClientIPHeader, interceptor.WithTrustedProxies(loopback)
	for want, opts := range map[string][]interceptor.Option{
		`"" is not a header's name`:           {proxies, header("")},
		`"X-Real-IP:" is not a header's name`: {proxies, header("X-Real-IP:")},
		"keep the one":                        {proxies, header("Forwarded"), header("X-Real-IP")},
		"no peer is trusted":                  {interceptor.WithTrustedProxies(), header("Forwarded")},
	} {
		_, err := interceptor.New(opts...)
		if err == nil {
			t.Fatalf("no error that says %s", want)
		}
		contains(t, err.Error(), want)
	}
}
