package nethttp

import (
	"encoding/json"
	"errors"
	"maps"
	"net/http"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/status"

	"github.com/protoguard/protoguard/interceptor"
	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/ground/effect"
	"github.com/protoguard/protoguard/internal/transport/adapt"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// Error answers with err as the middleware would: as application/problem+json, with a
// refusal's status and headers. Use it for the errors of Spend, Peek and Do. The text
// of an error that has no gRPC or Connect code is not sent. An error of
// [interceptor.NoEffect] acts like [NoEffect], unless w hides the guard's writer by lacking Unwrap.
func Error(w http.ResponseWriter, err error) {
	if refusal, _ := errors.AsType[*interceptor.Refusal](err); refusal != nil {
		r := &engine.Refusal{Reason: string(refusal.Reason), RetryAfter: refusal.RetryAfter}
		for _, v := range refusal.Violations {
			r.Violations = append(r.Violations, engine.Violation{Quota: rate.Quota(v.Quota)})
		}
		maps.Copy(w.Header(), adapt.Headers(engine.Reply{Refusal: r}, nil))
	}
	if effect.None(err) {
		noEffectOn(w)
	}
	writeProblem(w, err)
}

// codedStatus returns nil if err has no code.
func codedStatus(err error) *status.Status {
	if st := adapt.ConnectStatus(err); st != nil {
		return status.FromProto(st)
	}
	if st := adapt.GRPCStatus(err); st != nil {
		return status.FromProto(st)
	}
	return nil
}

func statusOf(err error) *status.Status {
	if st := codedStatus(err); st != nil {
		return st
	}
	return status.New(status.FromContextError(err).Code(), "")
}

// A problem is the body of RFC 9457. Its type and violated-policies are the RateLimit draft's.
type problem struct {
	Type     string   `json:"type,omitempty"`
	Title    string   `json:"title,omitempty"`
	Status   int      `json:"status"`
	Detail   string   `json:"detail,omitempty"`
	Code     string   `json:"code"`
	Reason   string   `json:"reason,omitempty"`
	Rule     string   `json:"rule,omitempty"`
	Violated []string `json:"violated-policies,omitempty"`
}

func newProblem(st *status.Status) problem {
	p := problem{Status: httpapi.Status(st), Detail: st.Message(), Code: code.Code(st.Code()).String()}
	info := httpapi.RefusalInfo(st)
	p.Reason, p.Rule = info.GetReason(), info.GetMetadata()["rule"]
	for _, detail := range st.Details() {
		if failure, ok := detail.(*errdetails.QuotaFailure); ok && info != nil {
			p.Type = "https://iana.org/assignments/http-problem-types#quota-exceeded"
			for _, v := range failure.GetViolations() {
				p.Violated = append(p.Violated, httpapi.PolicyID(v.GetQuotaId()))
			}
		}
	}
	return p
}

func (p problem) write(w http.ResponseWriter) {
	p.Title = http.StatusText(p.Status)
	w.Header().Del("Content-Length")
	w.Header().Set("Content-Type", "application/problem+json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(p) // fails only if the caller has left
}

func writeProblem(w http.ResponseWriter, err error) {
	p := newProblem(statusOf(err))
	if _, ok := errors.AsType[*tooLargeError](err); ok {
		p.Status = http.StatusRequestEntityTooLarge
	}
	p.write(w)
}
