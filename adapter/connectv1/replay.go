package connectv1

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"connectrpc.com/connect"

	"github.com/protoguard/protoguard/internal/engine"
	"github.com/protoguard/protoguard/internal/transport/adapt"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// A handler can set metadata on the call, on its response and on its error. Interceptors
// further out, and the Connect protocol, tell the three apart, so a replay puts each value
// back where it was. These lists in a record's header say which were not on the call:
// "name=2" is a field's last two values, and "name" all. No transport sends these names.
const (
	responseHeaders  = ":response-headers"
	responseTrailers = ":response-trailers"
	errorMeta        = ":error-meta"
)

// metadataOf returns what a handler has set on its response or on its error.
func metadataOf(res connect.AnyResponse, err error) (header, trailer map[string][]string) {
	header, trailer = map[string][]string{}, map[string][]string{}
	if res != nil {
		header[responseHeaders], header[responseTrailers] = keep(header, res.Header()), keep(trailer, res.Trailer())
	} else if failure, _ := errors.AsType[*connect.Error](err); failure != nil && !connect.IsWireError(failure) {
		copied := *failure // Meta writes to its error, which may be shared
		header[errorMeta] = keep(trailer, copied.Meta())
	}
	return header, trailer
}

// keep copies h to the empty md, and returns its list.
func keep(md map[string][]string, h http.Header) (list []string) {
	for name, values := range h {
		httpapi.AddMetadata(md, name, values)
	}
	for name, values := range md {
		list = append(list, fmt.Sprint(name, "=", len(values)))
	}
	return list
}

// move takes the listed values from md to h.
func move(h http.Header, md map[string][]string, list []string) {
	for _, entry := range list {
		name, count, _ := strings.Cut(entry, "=")
		values, first := md[name], 0
		if n, err := strconv.Atoi(count); err == nil && n >= 0 {
			first = max(len(values)-n, 0)
		}
		httpapi.AddFields(h, map[string][]string{name: values[first:]})
		md[name] = values[:first]
	}
}

type transport struct {
	adapt.ConnectCall
	replay *response // of a success, without its message
}

func (t *transport) Rejected(ctx context.Context, r engine.Reply) {
	if failure, ok := errors.AsType[*connect.Error](r.Err); ok {
		move(failure.Meta(), r.Trailer, r.Header[errorMeta])
	} else if r.Replayed {
		t.replay = &response{}
		move(t.replay.Header(), r.Header, r.Header[responseHeaders])
		move(t.replay.Trailer(), r.Trailer, r.Header[responseTrailers])
	}
	t.ConnectCall.Rejected(ctx, r)
}
