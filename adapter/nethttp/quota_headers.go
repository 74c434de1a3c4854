package nethttp

import (
	"maps"
	"net/http"
	"slices"
)

// A quotaWriter brings the quota headers up to date just before they leave, since the
// handler may have spent from a meter, or even returned, by then.
type quotaWriter struct {
	writer
	shown   http.Header
	current func() http.Header
}

func newQuotaWriter(w http.ResponseWriter, admitted http.Header, current func() http.Header) *quotaWriter {
	maps.Copy(w.Header(), admitted)
	return &quotaWriter{writer{ResponseWriter: w}, admitted, current}
}

// update leaves alone what the handler has replaced.
func (w *quotaWriter) update() {
	if w.status != 0 {
		return
	}
	h, current := w.Header(), w.current()
	for name, values := range current {
		if slices.Equal(h[name], w.shown[name]) {
			h[name] = values
		}
	}
	w.shown = current
}

func (w *quotaWriter) WriteHeader(status int) {
	w.update()
	w.writer.WriteHeader(status)
}

func (w *quotaWriter) Write(p []byte) (int, error) {
	w.update()
	return w.writer.Write(p)
}

func (w *quotaWriter) Flush() { _ = w.FlushError() }

func (w *quotaWriter) FlushError() error {
	w.update()
	return w.writer.FlushError()
}
