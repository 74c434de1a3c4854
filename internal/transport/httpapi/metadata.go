package httpapi

import (
	"encoding/base64"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/protoguard/protoguard/internal/transport/relay"
)

// GatewayMetadata is the metadata with which a gateway asks a gRPC server for the
// [Fields] of its answer, and in which it gets them, encoded like a URL's query.
const GatewayMetadata = relay.Mark

var (
	perResponse = []string{"connection", "date", "keep-alive", "proxy-connection", "te", "transfer-encoding", "upgrade"}
	perProtocol = []string{"accept-encoding", "content-encoding", "content-length", "content-type", "host", "trailer", "user-agent"}
)

// PerResponse reports whether a field describes one connection or one moment, and so is never replayed.
func PerResponse(name string) bool { return slices.Contains(perResponse, strings.ToLower(name)) }

// reserved reports whether a field, in lower case, is the business of an RPC protocol and not of a handler.
func reserved(name string) bool {
	return PerResponse(name) || slices.Contains(perProtocol, name) || strings.HasPrefix(name, ":") || strings.HasPrefix(name, "connect-") ||
		strings.HasPrefix(name, "grpc-") && name != "grpc-retry-pushback-ms"
}

// AddMetadata adds an HTTP field to md in gRPC's form, which is that of records:
// the name in lower case, and binary values decoded.
func AddMetadata(md map[string][]string, name string, values []string) {
	if name = strings.ToLower(name); reserved(name) || !httpguts.ValidHeaderFieldName(name) {
		return
	}
	binary := strings.HasSuffix(name, "-bin")
	for _, value := range Decode(name, values) {
		if !binary {
			value = controls.ReplaceAllString(value, " ")
		}
		md[name] = append(md[name], value)
	}
}

// controls matches what net/http mends or drops in a value. gRPC would break the call instead.
var controls = regexp.MustCompile(`[\x00-\x08\x0a-\x1f\x7f]`)

// Decode returns the values of a field, named in lower case, as gRPC would hand them on.
// It leaves out binary values that are not base64.
func Decode(name string, values []string) (decoded []string) {
	if !strings.HasSuffix(name, "-bin") {
		return values
	}
	for _, line := range values {
		for value := range strings.SplitSeq(line, ",") {
			if raw, err := base64.RawStdEncoding.DecodeString(strings.Trim(value, " \t=")); err == nil {
				decoded = append(decoded, string(raw))
			}
		}
	}
	return decoded
}

// AddFields is the reverse of [AddMetadata], for all of md.
func AddFields(h interface{ Add(name, value string) }, md map[string][]string) {
	for name, values := range md {
		if name = strings.ToLower(name); reserved(name) {
			continue
		}
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				value = base64.RawStdEncoding.EncodeToString([]byte(value))
			}
			h.Add(name, value)
		}
	}
}

// Added returns the values that were appended to before, or else all of now as its replacement.
func Added(before, now []string) (values []string, replaced bool) {
	if len(now) >= len(before) && slices.Equal(now[:len(before)], before) {
		return now[len(before):], false
	}
	return now, true
}
