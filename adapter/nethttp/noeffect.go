package nethttp

import (
	"context"
	"net/http"
	"path"
	"strings"
)

type recorderKey struct{}

// NoEffect says that the handler whose request has ctx has changed nothing. Its response
// is sent but not stored, and a retry with the same idempotency key runs again:
//
//	if queueIsFull {
//		nethttp.NoEffect(r.Context())
//		http.Error(w, "try again", http.StatusServiceUnavailable)
//		return
//	}
//
// A status alone does not say so, since a 503 may come from a back end that has done the
// work. NoEffect does nothing in a call without a key.
func NoEffect(ctx context.Context) {
	if w, ok := ctx.Value(recorderKey{}).(*recorder); ok {
		w.noEffect.Store(true)
	}
}

// noEffectOn is [NoEffect] for one who has only the handler's writer.
func noEffectOn(w http.ResponseWriter) {
	for {
		switch inner := w.(type) {
		case *recorder:
			inner.noEffect.Store(true)
			return
		case interface{ Unwrap() http.ResponseWriter }:
			w = inner.Unwrap()
		default:
			return
		}
	}
}

// fromRouter reports whether a router inside the guard has answered r by itself, so that
// the operation has yet to run.
func (w *recorder) fromRouter(r *http.Request, next http.Handler) bool {
	switch w.status {
	case http.StatusNotFound, http.StatusMethodNotAllowed:
		_, isMux := next.(*http.ServeMux)
		return isMux && r.Pattern == ""
	case http.StatusMovedPermanently, http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
		// Only to another spelling of the same URL: a handler may redirect elsewhere after its work.
		to, err := r.URL.Parse(w.atStatus.Get("Location"))
		return err == nil && to.Host == r.URL.Host && to.RawQuery == r.URL.RawQuery &&
			to.Path != r.URL.Path && cleanPath(to.Path) == cleanPath(r.URL.Path)
	}
	return false
}

func cleanPath(p string) string { return path.Clean("/" + strings.TrimPrefix(p, "/")) }
