package httpapi

import (
	"cmp"
	"net/http"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// statusClientClosed is the customary status of a cancelled request.
const statusClientClosed = 499

// statuses follows google/rpc/code.proto, like Connect and grpc-gateway. The other codes are 500.
var statuses = map[codes.Code]int{
	codes.Canceled:           statusClientClosed,
	codes.InvalidArgument:    http.StatusBadRequest,
	codes.DeadlineExceeded:   http.StatusGatewayTimeout,
	codes.NotFound:           http.StatusNotFound,
	codes.AlreadyExists:      http.StatusConflict,
	codes.PermissionDenied:   http.StatusForbidden,
	codes.ResourceExhausted:  http.StatusTooManyRequests,
	codes.FailedPrecondition: http.StatusBadRequest,
	codes.Aborted:            http.StatusConflict,
	codes.OutOfRange:         http.StatusBadRequest,
	codes.Unimplemented:      http.StatusNotImplemented,
	codes.Unavailable:        http.StatusServiceUnavailable,
	codes.Unauthenticated:    http.StatusUnauthorized,
}

// Status returns the HTTP status of an error.
func Status(st *status.Status) int {
	if RefusalInfo(st).GetReason() == "IDEMPOTENCY_KEY_REUSED" {
		return http.StatusUnprocessableEntity // as the draft asks
	}
	return cmp.Or(statuses[st.Code()], http.StatusInternalServerError)
}

// RefusalInfo returns the detail that marks st as a guard's refusal, or nil.
func RefusalInfo(st *status.Status) *errdetails.ErrorInfo {
	for _, detail := range st.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == "protoguard" {
			return info
		}
	}
	return nil
}

// statusCodes leaves 502 out, so that it is UNKNOWN and is stored. The server behind a gateway may
// have done the work, and UNAVAILABLE would invite a retry.
var statusCodes = map[int]codes.Code{
	http.StatusBadRequest:                   codes.InvalidArgument,
	http.StatusUnauthorized:                 codes.Unauthenticated,
	http.StatusForbidden:                    codes.PermissionDenied,
	http.StatusNotFound:                     codes.NotFound,
	http.StatusConflict:                     codes.Aborted,
	http.StatusRequestedRangeNotSatisfiable: codes.OutOfRange,
	http.StatusUnprocessableEntity:          codes.InvalidArgument,
	http.StatusTooManyRequests:              codes.ResourceExhausted,
	statusClientClosed:                      codes.Canceled,
	http.StatusInternalServerError:          codes.Internal,
	http.StatusNotImplemented:               codes.Unimplemented,
	http.StatusServiceUnavailable:           codes.Unavailable,
	http.StatusGatewayTimeout:               codes.DeadlineExceeded,
}

// Code returns the code that expressions see for a handler's HTTP status.
func Code(httpStatus int) codes.Code {
	switch {
	case httpStatus < http.StatusBadRequest:
		return codes.OK
	case httpStatus < http.StatusInternalServerError:
		return cmp.Or(statusCodes[httpStatus], codes.FailedPrecondition)
	}
	return cmp.Or(statusCodes[httpStatus], codes.Unknown)
}
