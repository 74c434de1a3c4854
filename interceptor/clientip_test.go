package interceptor_test

import (
	"net/netip"
	"testing"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/realip"
	"google.golang.org/grpc"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

const xff = "x-forwarded-for"

var (
	loopback = netip.MustParsePrefix("127.0.0.0/8")
	perIP    = limit("ip", `key: "client_ip" allow: {values: "10.0.0.0/8"}`+onceAMinute)
)

func TestARuleOnClientIPNeedsTheProxiesNamed(t *testing.T) {
	for _, policy := range []string{
		perIP,
		limit("a", `key: "request.id != '' ? request.id : client_ip"`+onceAMinute),
		limit("a", `when: "client_ip != '192.0.2.1'"`+onceAMinute),
		limit("a", `allow: {key: "client_ip" values: "10.0.0.0/8"}`+onceAMinute),
		`lock: {name: "l" key: "client_ip"}`,
		`idempotency: {scope: "client_ip"}`,
	} {
		files := interceptor.WithFiles(compile(t, rpc(unary, policy)))
		_, err := interceptor.New(files)
		if err == nil {
			t.Fatalf("New accepted %s", policy)
		}
		contains(t, err.Error(), "test.v1.S", "add interceptor.WithTrustedProxies", "or with none")

		guard, err := interceptor.New(files, interceptor.WithTrustedProxies())
		expect.NoError(t, err)
		expect.NoError(t, guard.Close())
	}
}

func TestForwardedForNeedsATrustedPeer(t *testing.T) {
	r := start(t, perIP, interceptor.WithTrustedProxies(netip.MustParsePrefix("192.0.2.0/24")))
	r.call(&request{}, xff, "198.51.100.1").ok()
	r.call(&request{}, xff, "198.51.100.2").limited("ip")
	r.call(&request{}, xff, "10.0.0.1").limited("ip")
}

func TestBehindAProxy(t *testing.T) {
	r := start(t, perIP, interceptor.WithTrustedProxies(loopback))
	r.call(&request{}, xff, "198.51.100.1").ok()
	r.call(&request{}, xff, "10.0.0.1, ::ffff:198.51.100.1").limited("ip")
	r.call(&request{}, xff, "2001:db8::1").ok()
	r.call(&request{}, xff, "2001:db8::2").limited("ip")
	r.call(&request{}, xff, "2001:db8:0:1::1").ok()
	r.call(&request{}, xff, "10.0.0.1").ok()
	r.call(&request{}, xff, "10.0.0.1").ok()

	r = start(t, perIP, interceptor.WithTrustedProxies(loopback), interceptor.WithIPv6Prefix(48))
	r.call(&request{}, xff, "2001:db8::1").ok()
	r.call(&request{}, xff, "2001:db8:0:1::1").limited("ip")
}

func TestAfterRealIP(t *testing.T) {
	after := func(header string, opts ...interceptor.Option) *rig {
		return rig{service: rpc(unary, perIP), opts: opts, server: []grpc.ServerOption{
			grpc.ChainUnaryInterceptor(realip.UnaryServerInterceptor([]netip.Prefix{loopback}, []string{header})),
		}}.start(t)
	}
	r := after(realip.XRealIp)
	r.call(&request{}, "x-real-ip", "198.51.100.1").ok()
	r.call(&request{}, "x-real-ip", "198.51.100.2").ok()
	r.call(&request{}, "x-real-ip", "::ffff:198.51.100.1").limited("ip")

	// realip believes the first line, which here is the caller's own.
	r = after(realip.XForwardedFor, interceptor.WithTrustedProxies(loopback))
	r.call(&request{}, xff, "203.0.113.1", xff, "198.51.100.1").ok()
	r.call(&request{}, xff, "203.0.113.2", xff, "198.51.100.1").limited("ip")
}

// Stored records are found by the /64, whatever address it embeds.
func TestIdempotencyScopesAnEmbeddedAddressByItsNetwork(t *testing.T) {
	r := start(t, `idempotency: {key: "request.id" scope: "client_ip" fingerprint: "client_ip + ''"}`, interceptor.WithTrustedProxies(loopback))
	r.call(&request{Id: "1"}, xff, "64:ff9b::192.0.2.1").ok()
	r.call(&request{Id: "1"}, xff, "64:ff9b::1:0:0:1").ok().replayed()
	r.call(&request{Id: "1"}, xff, "192.0.2.1").ok()
	expect.Equal(t, "runs", r.runs.Load(), 2)
}
