package expr

import (
	"errors"
	"net/netip"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/protoguard/protoguard/internal/ground/ipaddr"
)

// variables reads a call's variables, for CEL and for direct evaluation alike.
type variables struct {
	// request and response are the method's empty messages.
	request, response protoreflect.Message
	// lastSent makes response a stream's last message, whatever its status.
	lastSent bool
	address  addressForm
	ipv6Bits int
}

var errWrongMessage = errors.New("the message is not of the method's type")

func (v *variables) readRequest(call Call) (protoreflect.Message, error) {
	return orEmpty(call.Request(), v.request)
}

func (v *variables) readResponse(call Call) (protoreflect.Message, error) {
	if status, _ := call.Status(); code.Code(status) != code.Code_OK && !v.lastSent {
		return v.response, nil
	}
	return orEmpty(call.Response(), v.response)
}

func orEmpty(message proto.Message, empty protoreflect.Message) (protoreflect.Message, error) {
	if message == nil {
		return empty, nil
	}
	m := message.ProtoReflect()
	if !m.IsValid() {
		return empty, nil
	}
	if got, want := m.Descriptor(), empty.Descriptor(); got != want && got.FullName() != want.FullName() {
		return nil, errWrongMessage
	}
	return m, nil
}

// appendIP appends the text of client_ip.
func (v *variables) appendIP(b []byte, addr netip.Addr) []byte {
	switch v.address {
	case wholeAddress:
		return ipaddr.Canonical(addr).AppendTo(b)
	case networkOnly:
		return ipaddr.AppendNetwork(b, addr, v.ipv6Bits)
	default:
		return ipaddr.AppendKey(b, addr, v.ipv6Bits)
	}
}
