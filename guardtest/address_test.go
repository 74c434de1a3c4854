package guardtest_test

import (
	"net/netip"
	"testing"

	"github.com/protoguard/protoguard/guardtest"
	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/testing/expect"
	pb "github.com/protoguard/protoguard/internal/testing/testservice"
)

func TestFromIPFollowsWithClientIPHeader(t *testing.T) {
	for _, header := range []string{"Forwarded", "CF-Connecting-IP"} {
		client := pb.NewSmsServiceClient(guardtest.New(t, keyedBy(t, "client_ip"), interceptor.WithClientIPHeader(header)).Serve(register))
		var passed []bool
		for _, addr := range []string{"192.0.2.1", "2001:db8::1", "192.0.2.1"} {
			_, err := client.Send(guardtest.FromIP(t.Context(), netip.MustParseAddr(addr)), &pb.Request{})
			passed = append(passed, err == nil)
		}
		expect.Equal(t, header, passed, []bool{true, true, false})
	}
}
