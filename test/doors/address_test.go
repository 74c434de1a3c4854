package doors_test

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/adapter/gateway"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
)

const perAddress = `rate_limit: {name: "r" key: "client_ip" limit: {count: 1 per: "1m"}}`

func TestTheAddressComesFromTheNamedHeader(t *testing.T) {
	for header, spell := range map[string]func(addr string) string{
		"CF-Connecting-IP": func(addr string) string { return addr },
		" x-real-ip\n":     func(addr string) string { return addr }, //nolint:gocritic // as it is read from a file
		"Forwarded":        func(addr string) string { return `for=192.0.2.9, proto=https;For="` + addr + `:4711"` },
	} {
		s, addr := start(t, perAddress, interceptor.WithClientIPHeader(header)), netip.MustParseAddr("203.0.113.0")
		header = strings.TrimSpace(header)
		s.each(func(t *testing.T, d door) {
			addr = addr.Next()
			d.ask(t, &request{}, header, spell(addr.String())).is(t, "OK")
			d.ask(t, &request{}, header, spell(addr.String()), forwarded, "192.0.2.1").is(t, "RATE_LIMITED")
		})
	}
}

func TestTheNamedHeaderCannotBeForgedAtTheGateway(t *testing.T) {
	const header, client, balancer = "X-Real-Ip", "203.0.113.7", "127.0.0.8:4000"
	for name, c := range map[string]struct {
		opts []runtime.ServeMuxOption
		// spare is how many calls pass for having no address. They all share one counter.
		spare int
	}{
		"as documented": {},
		"named":         {[]runtime.ServeMuxOption{gateway.WithHeaders(header)}, 1},
		"legacy":        {[]runtime.ServeMuxOption{runtime.WithLegacyHeaderMatching()}, 1},
		"everything":    {[]runtime.ServeMuxOption{runtime.WithIncomingHeaderMatcher(func(name string) (string, bool) { return name, true })}, 1},
	} {
		mux := start(t, perAddress, interceptor.WithClientIPHeader(header)).newGateway(c.opts...)
		passed, forged := 0, netip.MustParseAddr("192.0.2.0")
		send := func(from string, pairs ...string) {
			if serveOnce(mux, "/Call", from, "{}", headers(pairs...)).Code == http.StatusOK {
				passed++
			}
		}
		fresh := func() string { forged = forged.Next(); return forged.String() }
		send(balancer, header, client)
		for range 3 {
			send(client+":1", header, fresh())
			send(client+":1", header, fresh(), forwarded, "127.0.0.8")
			send(client+":1", "Grpc-Metadata-"+header, fresh())
			send(client+":1", "Grpcgateway-"+header, fresh())
			send(balancer, header, client, "Grpc-Metadata-"+header, fresh())
			send(balancer, header, client, "Grpcgateway-"+header, fresh())
			send(balancer, header, "é"+fresh(), header, client)
		}
		expect.Equal(t, name+": calls of one client", passed, 1+c.spare)
		send(balancer, header, "203.0.113.8")
		expect.Equal(t, name+": with another client", passed, 2+c.spare)
	}
}

// The proxy writes the header, and passes on all else that the caller sends.
func TestPosingAsAGatewayChoosesNoAddress(t *testing.T) {
	s := start(t, perAddress, interceptor.WithClientIPHeader("X-Real-IP"))
	passed, forged := 0, netip.MustParseAddr("192.0.2.0")
	s.each(func(t *testing.T, d door) {
		forged = forged.Next()
		for _, pairs := range [][]string{
			{forwarded, forged.String()},
			{forwarded, forged.String(), "Grpcgateway-X-Real-Ip", "203.0.113.7"},
			{forwarded, "127.0.0.1", "Grpcgateway-X-Real-Ip", forged.String()},
		} {
			if d.ask(t, &request{}, append(pairs, "X-Real-Ip", "203.0.113.7", "Protoguard-Http", "1")...).reason == "" {
				passed++
			}
		}
	}, "gateway")
	expect.Equal(t, "calls that passed", passed, 1)
}

func TestDoTakesNoHeaderOfAnotherPeer(t *testing.T) {
	s := start(t, perAddress, interceptor.WithClientIPHeader("X-Real-IP"))
	do := func(ctx context.Context, c interceptor.Caller) error {
		_, err := s.guard.Do(interceptor.ContextWithCaller(ctx, c), call, &request{}, func(context.Context) (proto.Message, error) { return nil, nil })
		return err
	}
	outer := interceptor.ContextWithCaller(t.Context(), interceptor.Caller{Header: headers("X-Real-IP", "192.0.2.1")})
	loopback := interceptor.Caller{Addr: netip.MustParseAddr("127.0.0.1")}
	expect.NoError(t, do(outer, loopback))
	wantError(t, do(t.Context(), loopback), "ResourceExhausted")

	// Without an address there is no peer to trust.
	expect.NoError(t, do(outer, interceptor.Caller{}))
	wantError(t, do(t.Context(), interceptor.Caller{Header: headers("X-Real-IP", "192.0.2.2")}), "ResourceExhausted")
}

func TestEveryHTTPDoorTrustsAUnixSocketAsLoopback(t *testing.T) {
	s, addr := start(t, perAddress), netip.MustParseAddr("203.0.113.0")
	t.Chdir(t.TempDir()) // a socket's path must be short
	s.unix = true
	s.client.Transport.(*http.Transport).DialContext = func(ctx context.Context, _, socket string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	s.each(func(t *testing.T, d door) {
		addr = addr.Next()
		d.ask(t, &request{}, forwarded, addr.String()).is(t, "OK")
		d.ask(t, &request{}, forwarded, "192.0.2.1, "+addr.String()).is(t, "RATE_LIMITED")
	}, "grpc", "proxy", "do")
}
