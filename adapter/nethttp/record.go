package nethttp

import (
	"bytes"
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/protoguard/protoguard/internal/engine/answer"
	"github.com/protoguard/protoguard/internal/transport/httpapi"
)

// A route's response is stored in the record's header, under names that no RPC transport
// sends. docs/formats.md describes them.
const (
	statusKey  = ":status"
	headerKey  = ":header"
	trailerKey = ":trailer"
	openingKey = ":opening"
	headKey    = ":head"
	codingKey  = ":coding"
)

// stored returns the record's header. It has a status only if the response can be replayed.
// offers is the Accept-Encoding with which r arrived.
func (w *recorder) stored(r *http.Request, offers []string) map[string][]string {
	md := map[string][]string{answer.BodyKey: {string(w.body)}}
	head := r.Method == http.MethodHead
	if length, declared := w.declaredLength(); !w.storable() || declared && !head && length > len(w.body) {
		return md
	}
	md[statusKey], md[openingKey] = []string{strconv.Itoa(w.status)}, append([]string{stepBegin}, w.opening...)
	md[headerKey], md[trailerKey] = without(w.header, httpapi.PerResponse), without(w.trailer, httpapi.PerResponse)
	if head && len(w.body) == 0 {
		md[headKey] = []string{"true"}
	}
	if coding := w.atStatus.Get("Content-Encoding"); coding != w.before.Get("Content-Encoding") && accepts(offers, coding) {
		md[codingKey] = []string{strings.ToLower(coding)}
	}
	return md
}

// storedStatus returns zero if md is not a whole response of a route.
func storedStatus(md map[string][]string) int {
	status, err := strconv.Atoi(strings.Join(md[statusKey], ""))
	if err != nil || status < http.StatusOK || status > 999 {
		return 0
	}
	return status
}

// answers reports whether md is a response that r can be given.
func answers(md map[string][]string, r *http.Request) bool {
	if len(md[headKey]) > 0 && r.Method != http.MethodHead { // the handler may have left out the body that r needs
		return false
	}
	coding := refusedCoding(md, r)
	return storedStatus(md) != 0 && (coding == "" || coding == "gzip")
}

// refusedCoding returns the compression that the first caller asked for, if r does not accept it.
func refusedCoding(md map[string][]string, r *http.Request) string {
	if coding := strings.Join(md[codingKey], ""); coding != "" && !accepts(r.Header.Values("Accept-Encoding"), coding) {
		return coding
	}
	return ""
}

func accepts(offers []string, coding string) (accepted bool) {
	for offer := range strings.SplitSeq(strings.Join(offers, ","), ",") {
		name, weight, _ := strings.Cut(strings.ToLower(strings.Join(strings.Fields(offer), "")), ";q=")
		q, err := strconv.ParseFloat(weight, 64)
		if wanted := err != nil || q > 0; name == "*" {
			accepted = wanted
		} else if name != "" && strings.EqualFold(name, coding) {
			return wanted
		}
	}
	return accepted
}

// writeStored replays a response. The guard's report has the last word in its header.
func writeStored(w http.ResponseWriter, r *http.Request, md map[string][]string, report http.Header) {
	res := response{
		status: storedStatus(md), header: md[headerKey], trailer: md[trailerKey],
		opening: []string{stepStatus}, body: []byte(strings.Join(md[answer.BodyKey], "")),
	}
	if steps := md[openingKey]; len(steps) > 0 {
		res.opening = steps
	}
	var unzipped io.Reader
	if refusedCoding(md, r) == "gzip" {
		if reader, err := gzip.NewReader(bytes.NewReader(res.body)); err == nil {
			unzipped, res.body, res.opening = reader, nil, []string{stepStatus}
			res.header = without(res.header, func(name string) bool {
				return slices.Contains([]string{"Content-Encoding", "Content-Length"}, name)
			})
		}
	}
	apply(w.Header(), res.header...)
	maps.Copy(w.Header(), report)
	if res.begin(w); unzipped != nil {
		_, _ = io.Copy(w, unzipped) // fails only if the caller has left
	}
	apply(w.Header(), res.trailer...)
}
