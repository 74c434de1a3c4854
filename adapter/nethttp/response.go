package nethttp

import (
	"net/http"
	"strconv"
	"strings"
)

// The steps that open a response. Middleware further out depends on their order: it may set its
// cookie at the first step, guess the content type from the first write, and compress by size
// unless there is a flush. So they are repeated as the handler took them.
const (
	stepBegin  = "begin"  // comes first in a record, which cannot hold an empty list
	stepStatus = "status" // the handler called WriteHeader
	stepEdit   = "edit"   // "edit Name: value": it edited the header after that
	stepWrite  = "write"  // "write 12": it wrote the body up to this offset
	stepFlush  = "flush"
)

// A response is what a handler did to its writer. The first caller and a replay
// get it by the same code, so that they get the same.
type response struct {
	status int
	// header has the edits before the status, and trailer those after the opening.
	header, trailer []string
	// opening has the steps up to the first write, and the first flush.
	opening []string
	body    []byte
}

// begin writes all but the edits of the header, which come before, and those of the trailer.
// Writes fail only if the caller has left.
func (r *response) begin(w http.ResponseWriter) {
	written := 0
	for _, step := range r.opening {
		switch kind, argument, _ := strings.Cut(step, " "); kind {
		case stepStatus:
			w.WriteHeader(r.status)
		case stepEdit:
			apply(w.Header(), argument)
		case stepWrite:
			if end, err := strconv.Atoi(argument); err == nil && written <= end && end <= len(r.body) {
				_, _ = w.Write(r.body[written:end])
				written = end
			}
		case stepFlush:
			_ = http.NewResponseController(w).Flush()
		}
	}
	if written < len(r.body) {
		_, _ = w.Write(r.body[written:])
	}
}
