package nethttp

import (
	"bufio"
	"cmp"
	"net"
	"net/http"
)

// A writer notes the status of a handler whose response is not stored.
type writer struct {
	http.ResponseWriter
	status int // zero until the handler has chosen one
}

func isInformational(status int) bool {
	return status < http.StatusOK && status != http.StatusSwitchingProtocols
}

func (w *writer) WriteHeader(status int) {
	if w.status == 0 && !isInformational(status) {
		w.status = status
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *writer) Write(p []byte) (int, error) {
	w.status = cmp.Or(w.status, http.StatusOK)
	return w.ResponseWriter.Write(p)
}

func (w *writer) Flush() { _ = w.FlushError() }

func (w *writer) FlushError() error {
	err := http.NewResponseController(w.ResponseWriter).Flush()
	if err == nil {
		w.status = cmp.Or(w.status, http.StatusOK)
	}
	return err
}

func (w *writer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffer, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		w.status = http.StatusSwitchingProtocols
	}
	return conn, buffer, err
}

// Unwrap serves the rest of [http.ResponseController].
func (w *writer) Unwrap() http.ResponseWriter { return w.ResponseWriter }
