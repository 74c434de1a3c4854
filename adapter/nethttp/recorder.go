package nethttp

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync/atomic"

	"golang.org/x/net/http/httpguts"

	"github.com/protoguard/protoguard/idempotency"
)

// A recorder is the writer of an idempotent call. It keeps the response, and holds it
// back until it is stored, flushed or too large to store.
type recorder struct {
	response // its status is zero until the handler has chosen one, and its body at most one byte over the limit

	outer http.ResponseWriter
	ctx   context.Context // the handler's
	limit int
	// inTx says that the response is not true until a transaction has committed.
	inTx bool

	// own is the header that the handler sees. It is a copy, since middleware further out writes to
	// the real one as the response passes. Those edits must be neither stored nor overwritten.
	own http.Header
	// These are copies of own: from before the handler, from when it chose its status, and from the
	// last edit that the response has recorded.
	before, atStatus, noted http.Header

	wrote, flushed, sent, hijacked bool
	// late says that ctx had ended when the handler chose its status.
	late     bool
	noEffect atomic.Bool // under [http.TimeoutHandler], the handler has a goroutine of its own
}

func newRecorder(ctx context.Context, outer http.ResponseWriter, limit int) *recorder {
	return &recorder{
		outer: outer, ctx: ctx, limit: limit, inTx: idempotency.Tx(ctx) != nil,
		own: outer.Header().Clone(), before: outer.Header().Clone(),
	}
}

func (w *recorder) Header() http.Header { return w.own }

func (w *recorder) WriteHeader(status int) {
	switch {
	case w.status != 0:
	case isInformational(status): // it leaves at once, with a header that is not yet final
		apply(w.outer.Header(), changes(w.before, w.own)...)
		w.outer.WriteHeader(status)
		apply(w.outer.Header(), changes(w.own, w.before)...)
	default:
		w.choose(status)
		w.opening = append(w.opening, stepStatus)
	}
}

// choose sets the status, unless there is one.
func (w *recorder) choose(status int) {
	if w.status == 0 {
		w.status, w.late, w.header = status, w.ctx.Err() != nil, changes(w.before, w.own)
		w.atStatus = w.own.Clone()
		w.noted = w.atStatus
	}
}

// open adds a step to the opening, after the edits that came before it.
func (w *recorder) open(step string) {
	for _, edit := range changes(w.noted, w.own) {
		w.opening = append(w.opening, stepEdit+" "+edit)
	}
	w.noted, w.opening = w.own.Clone(), append(w.opening, step)
}

func (w *recorder) Write(p []byte) (int, error) {
	if w.choose(http.StatusOK); !w.storable() {
		return w.outer.Write(p)
	}
	room := w.limit - len(w.body)
	if len(p) > room {
		if w.inTx { // or the caller would have the whole response before the commit
			w.header = append(w.header, "Content-Length:")
		}
		w.send()
		w.body = append(w.body, p[:room+1]...) // enough for the record to be refused for its size
		return w.outer.Write(p)
	}
	if w.body = append(w.body, p...); w.sent {
		_, _ = w.outer.Write(p) // if the caller has left, its retry still needs the rest
	} else if !w.wrote {
		w.wrote = true
		w.open(fmt.Sprint(stepWrite, " ", len(w.body)))
	}
	return len(p), nil
}

func (w *recorder) storable() bool { return !w.hijacked && len(w.body) <= w.limit }

func (w *recorder) Flush() { _ = w.FlushError() }

func (w *recorder) FlushError() error {
	w.choose(http.StatusOK)
	if w.sent {
		if err := http.NewResponseController(w.outer).Flush(); !w.storable() {
			return err
		}
		return nil
	}
	if !w.flushed {
		if w.flushed = true; w.wrote {
			w.opening = append(w.opening, fmt.Sprint(stepWrite, " ", len(w.body)))
		}
		w.open(stepFlush)
	}
	if !w.inTx {
		w.send()
	}
	return nil
}

func (w *recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	if w.status != 0 {
		w.send()
	}
	conn, buffer, err := http.NewResponseController(w.outer).Hijack()
	if err == nil {
		w.choose(http.StatusSwitchingProtocols)
		w.status, w.sent, w.hijacked = http.StatusSwitchingProtocols, true, true
	}
	return conn, buffer, err
}

// Unwrap serves the rest of [http.ResponseController].
func (w *recorder) Unwrap() http.ResponseWriter { return w.outer }

// send passes on what has been held back.
func (w *recorder) send() {
	if !w.sent {
		w.sent = true
		apply(w.outer.Header(), w.header...)
		w.begin(w.outer)
	}
}

// end completes the response of a handler that has returned.
func (w *recorder) end() {
	w.choose(http.StatusOK)
	w.trailer = changes(w.noted, w.own)
}

// deliver gives the first caller the rest of the response.
func (w *recorder) deliver() {
	w.send()
	apply(w.outer.Header(), w.trailer...)
}

// leaveHeader hands the header of a handler that has panicked to the middleware that recovers.
func (w *recorder) leaveHeader() {
	if !w.sent {
		apply(w.outer.Header(), without(changes(w.before, w.own), func(name string) bool {
			return slices.Contains([]string{"Content-Encoding", "Content-Length"}, name) // the body stays behind
		})...)
	}
}

func (w *recorder) declaredLength() (_ int, declared bool) {
	length, err := strconv.Atoi(w.atStatus.Get("Content-Length"))
	return length, err == nil && w.status != http.StatusNotModified
}

// mayBeCut reports whether a successful response may lack its end. It is asked if the handler's
// context ended before the handler returned. A response that was begun after that is whole, since
// nothing was left to interrupt it.
func (w *recorder) mayBeCut() bool {
	if w.hijacked || w.status == http.StatusNoContent || w.status >= http.StatusMultipleChoices {
		return false
	}
	if length, declared := w.declaredLength(); declared {
		return length > len(w.body)
	}
	// Compression between the guard and the handler holds a short body back, and so hides when it began.
	added := w.atStatus["Vary"][min(len(w.before["Vary"]), len(w.atStatus["Vary"])):]
	return !w.late || httpguts.HeaderValuesContainsToken(added, "Accept-Encoding")
}
