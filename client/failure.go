package client

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	firstBackoff = 100 * time.Millisecond
	maxDoublings = 5
	// A ban may last for days; a call without a deadline should not.
	maxOpenEndedWait = time.Minute
)

// A failure is what one attempt's error and trailers say.
type failure struct {
	refused  bool // by this method's guard, so the handler did not run
	aboutKey bool // the refusal describes an earlier call with the same key
	passing  bool // another attempt may fare better
	// overloaded says that the call was shed, by this server or by one behind it.
	overloaded bool
	hint       time.Duration
}

func readFailure(method string, err error, trailer metadata.MD) failure {
	if len(trailer.Get("idempotency-replayed")) > 0 {
		return failure{} // a stored answer, which will not change
	}
	st, pushback := status.Convert(err), trailer.Get("grpc-retry-pushback-ms")
	f := failure{passing: st.Code() == codes.Unavailable}
	for _, detail := range st.Details() {
		switch detail := detail.(type) {
		case *errdetails.RetryInfo:
			f.passing, f.hint = true, max(f.hint, detail.GetRetryDelay().AsDuration())
		case *errdetails.ErrorInfo:
			f.overloaded = f.overloaded || detail.GetDomain() == "protoguard" && detail.GetReason() == "SERVER_OVERLOADED"
			// A handler that returns another guard's refusal has run. That status
			// names another method, or comes without the guard's trailer.
			if detail.GetDomain() == "protoguard" && detail.GetMetadata()["method"] == method && len(pushback) > 0 {
				f.refused, f.aboutKey = !followsHandler(detail), strings.HasPrefix(detail.GetReason(), "IDEMPOTENCY_")
			}
		}
	}
	// As in gRPC's own retries, anything but one number from 0 up means stop.
	if len(pushback) > 0 {
		ms, err := strconv.ParseUint(pushback[0], 10, 40)
		f.passing = f.passing && err == nil && len(pushback) == 1
		f.hint = max(f.hint, time.Duration(ms)*time.Millisecond)
	}
	return f
}

// followsHandler picks out the refusals that can come after the handler has had an
// effect: that of a Spend, and a SQL store's when it could not confirm the commit.
func followsHandler(info *errdetails.ErrorInfo) bool {
	return info.GetMetadata()["handler_ran"] != "" ||
		info.GetReason() == "STORE_UNAVAILABLE" && info.GetMetadata()["rule"] == "idempotency"
}

// pause returns how long to wait before the next attempt, or false if waiting is
// pointless. Jitter only adds, since a call that comes early is refused again.
func (f failure) pause(ctx context.Context, attempt int) (time.Duration, bool) {
	wait := f.hint
	if wait <= 0 {
		wait = firstBackoff << min(attempt-1, maxDoublings)
	}
	jitter, fits := wait/5, wait <= maxOpenEndedWait
	if deadline, ok := ctx.Deadline(); ok {
		left := time.Until(deadline)
		jitter, fits = min(jitter, (left-wait)/2), wait < left
	}
	if !f.passing || !fits {
		return 0, false
	}
	return wait + rand.N(jitter+1), true
}

// withEarlier adds to a refusal's message the error of an earlier attempt that may have run. The
// server does not keep that error.
func withEarlier(refusal, earlier error) error {
	st, first := status.Convert(refusal).Proto(), status.Convert(earlier)
	st.Message += fmt.Sprintf(" (an earlier attempt ended with %s: %s)", first.Code(), first.Message())
	return status.ErrorProto(st)
}
