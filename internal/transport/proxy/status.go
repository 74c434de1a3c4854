package proxy

import (
	"fmt"
	"io"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// This file reads the errors that grpc-go makes itself. Only their text tells them
// apart, so test/proxy provokes each, and fails if a new version words it differently.

const detailsTrailer = "grpc-status-details-bin"

// unreadable reports whether grpc-go has refused a response that is too large or badly compressed.
// The upstream's status may have come meanwhile, and is not this one. An upstream in Go says the
// same of a request, and taking that for a lost answer errs on the safe side.
func unreadable(err error) bool {
	st := status.Convert(err)
	return (st.Code() == codes.ResourceExhausted || st.Code() == codes.Internal) && strings.HasPrefix(st.Message(), "grpc: ")
}

// turnedAway reports whether HTTP/2 vouches that the upstream has not begun a call that it has not
// answered: the call was beyond a GOAWAY, or got REFUSED_STREAM.
func turnedAway(err error) bool {
	switch status.Convert(err).Message() {
	case "the connection is draining", "stream terminated by RST_STREAM with error code: REFUSED_STREAM":
		return true
	}
	return false
}

// asSent returns the upstream's own status, or io.EOF for OK, if grpc-go has replaced it with
// INTERNAL because its details name another code. Other clients accept that.
func asSent(err error) error {
	rest, replaced := strings.CutPrefix(status.Convert(err).Message(), detailsTrailer+" mismatch: grpc-status=")
	if !replaced {
		return err
	}
	name, rest, _ := strings.Cut(rest, ", ")
	var message string
	if _, unread := fmt.Sscanf(rest, "grpc-message=%q", &message); unread != nil {
		return err
	}
	if name == codes.OK.String() {
		return io.EOF
	}
	for code := range codes.Unauthenticated + 1 {
		if name == code.String() {
			return status.Error(code, message)
		}
	}
	return status.Error(codes.Unknown, message) // as gRPC says to read a code beyond its own
}
