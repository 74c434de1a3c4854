package nethttp

import (
	"context"
	"maps"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/engine/rate"
	"github.com/protoguard/protoguard/internal/transport/adapt"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// transport is the [engine.Upload] of one request.
type transport struct {
	adapt.Request
	adapt.AnyErrors
	route *route
	upload
	verdict
}

// An upload is the request, as far as the guard has read it.
type upload struct {
	request *http.Request
	body    body
	// complete says that the body has been read to its end.
	complete           bool
	messageFingerprint string
}

// A verdict is what the handler and the engine have said, kept for respond to write.
type verdict struct {
	// answered says that the handler's response is to be sent.
	answered bool
	// own is the handler's status as an error, or nil for a success.
	own      error
	recorder *recorder // nil unless the handler ran with a key

	replay engine.Reply
	report http.Header
}

func (rt *route) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	t := &transport{
		Request: adapt.Request{RemoteAddr: r.RemoteAddr, Host: r.Host, Fields: adapt.Header(r.Header), TLS: r.TLS},
		route:   rt, upload: upload{body: body{source: r.Body, limit: rt.maxBodySize}},
	}
	if r.Body == nil {
		t.body.source = http.NoBody
	}
	t.request = r.WithContext(engine.WithCaller(r.Context(), t))
	defer t.cleanUp(r)

	if rt.rules == nil {
		if _, err := t.ReadRequest(); err != nil { // also without rules, since it may check a signature
			Error(w, err)
		} else {
			t.handle(t.request.Context(), w, next)
		}
		return
	}
	var reporting *quotaWriter
	response, err := rt.rules.Run(t.request.Context(), t, func(ctx context.Context, record bool) engine.Reply {
		if quotas := rt.target.Rules.ReportedQuotas(ctx); len(quotas) > 0 {
			reporting = newQuotaWriter(w, adapt.Headers(engine.Reply{}, quotas), func() http.Header {
				if t.report != nil { // the call has settled
					return t.report
				}
				return adapt.Headers(engine.Reply{}, rt.target.Rules.ReportedQuotas(ctx))
			})
			w = reporting
		}
		if record {
			return t.runRecorded(ctx, w, next)
		}
		return t.run(ctx, w, next)
	})
	t.respond(w, response, err)
	if reporting != nil {
		reporting.update() // where nothing was written
	}
}

// handle runs the handler on a copy of the request, which takes the place of t.request.
func (t *transport) handle(ctx context.Context, w http.ResponseWriter, next http.Handler) {
	t.request = t.request.WithContext(ctx)
	t.request.Body = t.body.whole(t.complete)
	next.ServeHTTP(w, t.request)
}

func (t *transport) cleanUp(original *http.Request) {
	t.body.discard()
	removeFiles(t.request, original)
	if t.request.Pattern != original.Pattern { // a ServeMux leaves it there for metrics further out
		original.Pattern = t.request.Pattern
	}
}

func (t *transport) run(ctx context.Context, w http.ResponseWriter, next http.Handler) engine.Reply {
	caller, out := t.request.Context(), &writer{ResponseWriter: w}
	t.handle(ctx, out, next)
	if out.status == 0 && ctx.Err() != nil { // it gave up, and net/http would call that a 200
		// If the guard did not stop it, the answer is for the middleware that did.
		t.answered, t.own = caller.Err() != nil, status.FromContextError(ctx.Err()).Err()
	} else {
		t.answered, t.own = true, errorOf(out.status)
	}
	return engine.Reply{Err: t.own}
}

func (t *transport) runRecorded(ctx context.Context, w http.ResponseWriter, next http.Handler) engine.Reply {
	out, returned := newRecorder(ctx, w, t.route.target.Rules.MaxResultSize()), false
	t.recorder = out
	offers := t.request.Header.Values("Accept-Encoding") // which middleware that compresses may remove
	defer func() {
		if !returned {
			out.leaveHeader()
		}
	}()
	t.handle(context.WithValue(ctx, recorderKey{}, out), out, next)
	returned = true
	if ctx.Err() != nil && (out.status == 0 || out.mayBeCut()) {
		return engine.Reply{Err: status.FromContextError(ctx.Err()).Err(), NoEffect: out.noEffect.Load()}
	}
	out.end()
	t.answered, t.own = true, errorOf(out.status)
	stored := out.stored(t.request, offers)
	if t.messageFingerprint != "" {
		stored[answer.MessageKey] = []string{t.messageFingerprint}
	}
	return engine.Reply{Err: t.own, Header: stored, NoEffect: out.noEffect.Load() || out.fromRouter(t.request, next)}
}

// errorOf returns nil for a success.
func errorOf(httpStatus int) error {
	return status.Error(httpapi.Code(httpStatus), http.StatusText(httpStatus))
}

// respond compares errors as values, to see whether the engine or on_reject has replaced them.
func (t *transport) respond(w http.ResponseWriter, response any, err error) {
	switch {
	case t.answered && err == t.own: //nolint:errorlint // see above
		if t.recorder != nil {
			t.recorder.deliver()
		}
		return
	case t.recorder != nil && t.recorder.sent:
		// The response was cut or its commit has failed, and the caller must not take it for an
		// answer. The deadline breaks it even where middleware swallows the panic.
		_ = http.NewResponseController(w).SetWriteDeadline(time.Unix(1, 0))
		panic(http.ErrAbortHandler)
	}
	maps.Copy(w.Header(), t.report)
	switch message, _ := response.(proto.Message); {
	case message != nil && err == nil:
		writeMessage(w, message)
	case answers(t.replay.Header, t.request) && err == t.replay.Err: //nolint:errorlint // see above
		writeStored(w, t.request, t.replay.Header, t.report)
	default:
		writeProblem(w, err)
	}
}

// writeMessage writes the answer of on_reject.
func writeMessage(w http.ResponseWriter, message proto.Message) {
	body, err := protojson.Marshal(message)
	if err != nil {
		writeProblem(w, status.Error(codes.Internal, "the answer of on_reject cannot be written as JSON"))
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(body)
}

// CanReplay is false of an RPC's response, which is not in the route's format.
func (t *transport) CanReplay(r engine.Reply) bool {
	return r.Err != nil || answers(r.Header, t.request)
}

func (t *transport) Rejected(_ context.Context, r engine.Reply) { t.replay = r }

func (t *transport) Report(_ context.Context, r engine.Reply, quotas []rate.Quota) {
	t.report = adapt.Headers(r, quotas)
}
